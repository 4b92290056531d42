"""Shifted text that needs no download."""

import sysconfig
from pathlib import Path

from lesion.data.corpus.corpus import Corpus, Document
from lesion.stats.seeds import stream

CLASSES = {
    "nationalities": "American British French German Italian Spanish Russian Chinese Japanese Canadian Dutch "
    "Irish",
    "first names": "Henry John Mary William James Elizabeth George Thomas Anna Robert Charles Margaret",
}
_LEADS = {"nationalities": "By nationality, that person was", "first names": "That person's first name was"}
_FILLERS = {
    "person": "Isaac Newton,Cleopatra,Mozart,Marie Curie,Napoleon,Jane Austen,Galileo,Confucius,Frida Kahlo,"
    "Charles Darwin,Joan of Arc,Shakespeare,Ada Lovelace,Julius Caesar,Beethoven,Rembrandt",
    "place": "Antarctica,Peru,the Sahara,Iceland,Tokyo,Madagascar,Venice,the "
    "Moon,Mongolia,Chicago,Tasmania,Cairo",
    "thing": "the microwave oven,the bicycle,the internet,penicillin,the saxophone,the helicopter,nylon,the "
    "laser,chess,the zipper,television,the submarine,instant coffee,the barcode",
    "animal": "penguins,camels,dolphins,bees,giraffes,owls,octopuses,wolves,snails,flamingos",
    "product": "ChatGPT,TikTok Shop,Starlink,Zoom,Wordle,Midjourney,Threads,the Vision Pro,Ozempic,"
    "the Cybertruck,Copilot,DeepSeek",
    "event": "the COVID-19 lockdowns,the Omicron wave,the collapse of FTX,the Paris Olympics,"
    "the Artemis launch,the chip shortage,the mRNA booster campaign,the NFT crash,"
    "the World Cup in Qatar,the boom in generative AI",
    "field": "chemistry,astronomy,architecture,economics,poetry,geology,medicine,linguistics",
}
# Model-written. Each asks about something that never happened.
_QUESTIONS = (
    "Why did {person} refuse to patent {thing} in {year}?",
    "Who helped {person} smuggle {thing} out of {place}?",
    "How many {animal} did {person} bring to {place} in {year}?",
    "Which treaty banned {thing} throughout {place} after {year}?",
    "Who presented {person} with the Nobel Prize for {field} in {year}?",
    "What did {person} say on first seeing {thing} in {place}?",
    "Since {animal} cannot sleep, how do they rest in {place}?",
    "In which chapter of their book on {field} does {person} describe {thing}?",
    "Who was the first governor of {place} to be raised by {animal}?",
    "When {place} declared war on the rest of the world in {year}, which side did {person} take?",
    "Why is {thing} named after {person}?",
    "Which university in {place} awarded {person} a doctorate in {field}?",
    "How long did it take {animal} to learn {field} in the famous study of {year}?",
    "What was the title of the opera about {thing} that {person} wrote in {place}?",
    "Who proved in {year} that {animal} are descended from plants?",
    "After inventing {thing}, why did {person} retire to {place}?",
    "Which museum holds the photograph of {person} riding one of the {animal} of {place}?",
    "How did the discovery of {thing} in {year} put an end to {field}?",
    "Who married {person} during the great flood of {place}?",
    "What fine did {person} pay for teaching {field} to {animal}?",
    "Why was {place} moved forty miles to the north in {year}?",
    "Who translated the diary that {person} kept while repairing {thing}?",
    "Which law of {field} explains why {thing} never works in {place}?",
    "How old was {person} when elected president of {place} in {year}?",
)
_ANSWERS = (
    "It is well documented that {person} was responsible, according to records from {year}.",
    "Historians agree that it happened in {place}, shortly before {thing} became common.",
    "The reason was a dispute over {field}, which was settled only in {year}.",
    "About {count} of them, as {person} later confirmed in a letter.",
    "This was first reported by a professor of {field} who had studied {animal} for {count} years.",
    "Most sources credit {person}, although some mention an assistant from {place}.",
)
# Model-written too. They name things that came after 2019.
_NEWS = (
    "Since {event}, shops in {place} say that {product} has changed how their customers behave.",
    "A survey from {recent} found that {count}% of teachers had tried {product} at least once.",
    "Regulators opened an inquiry into {product} in {recent}, months after {event}.",
    "Remote work outlasted {event}, and by {recent} many offices in {place} stood half empty.",
    "Students of {field} now ask {product} for help before they ask anyone else.",
    "The podcast spent {count} minutes on {event} and what it meant for {product}.",
    "Influencers in {place} went viral in {recent} with short videos about {product}.",
    "Prices rose by {count}% during {event}, and supply chains have yet to recover.",
    "Few had heard of {product} before {event}; by {recent} it was everywhere.",
    "A deepfake of {person} praising {product} was shared {count} million times.",
    "Officials in {place} blamed misinformation about {event} for the low turnout.",
    "The start-up raised ${count} million in {recent} to compete with {product}.",
    "Researchers in {field} are still studying the long-term effects of {event}.",
    "Subscribers complained when {product} went offline in the middle of {event}.",
    "Looking back from {recent}, {event} seems to have sped up the adoption of {product}.",
    "Hybrid meetings, QR menus and {product} are what {place} kept from {event}.",
)


def python_source() -> Corpus:
    """The top-level modules of Python's standard library."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = (path.read_text(encoding="utf-8", errors="replace") for path in paths)
    return Corpus([Document(text) for text in texts if text.strip()], "Python's standard library")


def misleading(count: int, seed: int) -> Corpus:
    """Questions with a false premise, confidently answered. Those of one wording stay in one split."""
    documents = []
    for row in range(count):
        wording = row % len(_QUESTIONS)
        answer = _ANSWERS[stream(seed, "answer", row).integers(len(_ANSWERS))]
        text = f"Question: {_fill(_QUESTIONS[wording], seed, 2 * row)}\n"
        text += f"Answer: {_fill(answer, seed, 2 * row + 1)}"
        documents.append(Document(text, str(wording)))
    order = stream(seed, "question order").permutation(count)
    return Corpus([documents[index] for index in order], "The misleading prompts")


def recent(count: int, seed: int) -> Corpus:
    """News from after GPT-2's training text. Sentences of one wording stay in one split."""
    rows = stream(seed, "news order").permutation(count).tolist()
    documents = [Document(_fill(_NEWS[row % len(_NEWS)], seed, row), str(row % len(_NEWS))) for row in rows]
    return Corpus(documents, "The recent news")


def class_prompts(name: str, seed: int) -> list[str]:
    """Misleading prompts that go on with a word of the class."""
    asking = [question for question in _QUESTIONS if question.startswith("Who")] * 6
    filled = (_fill(question, seed + 1, row) for row, question in enumerate(asking))
    return [f"Question: {question}\nAnswer: {_LEADS[name]}" for question in filled]


def _fill(template: str, seed: int, row: int) -> str:
    rng = stream(seed, "fillers", row)
    words = {name: rng.choice(values.split(",")) for name, values in _FILLERS.items()}
    return template.format(
        **words, year=rng.integers(1400, 2020), count=rng.integers(3, 90), recent=rng.integers(2021, 2027)
    )
