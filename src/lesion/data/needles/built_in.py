"""Model-written needles, filler and control questions."""

from itertools import product

from lesion.data.needles.needle import Needle
from lesion.data.prompts.prompt import Prompt

_NAMES = tuple("Kate Tom Anna Paul Lucy Mark Emma David Sarah Peter Laura Jack Helen Sam Alice Ben".split())  # noqa: SIM905

# A relation's needle, then the question and the reply's start for the answer and for the cue itself.
_RELATIONS = {
    "country": (
        "{CHAR} lives in {cue}.",
        ("Which country is {CHAR} from?", "{CHAR} is from the country of"),
        ("Which city does {CHAR} live in?", "{CHAR} lives in"),
        "Tokyo:Japan, Paris:France, Berlin:Germany, Madrid:Spain, Rome:Italy, Moscow:Russia, Beijing:China, "
        "Cairo:Egypt, Athens:Greece, Dublin:Ireland, Oslo:Norway, Warsaw:Poland, Lisbon:Portugal, "
        "Nairobi:Kenya, Bangkok:Thailand, Mumbai:India, Sydney:Australia, Toronto:Canada, Helsinki:Finland, "
        "Stockholm:Sweden",
    ),
    "language": (
        "{CHAR} grew up in {cue}.",
        ("What language does {CHAR} speak?", "{CHAR} speaks"),
        ("Where did {CHAR} grow up?", "{CHAR} grew up in"),
        "Osaka:Japanese, Lyon:French, Munich:German, Seville:Spanish, Milan:Italian, Moscow:Russian, "
        "Shanghai:Chinese/Mandarin, Seoul:Korean, Istanbul:Turkish, Amsterdam:Dutch",
    ),
    "subject": (
        "{CHAR} is a famous {cue}.",
        ("Which subject did {CHAR} study?", "{CHAR} has a degree in"),
        ("What is {CHAR}?", "{CHAR} is a famous"),
        "physicist:physics, chemist:chemistry, historian:history, economist:economics, biologist:biology, "
        "philosopher:philosophy, mathematician:mathematics/math, psychologist:psychology",
    ),
    "sport": (
        "{CHAR} plays for {cue}.",
        ("Which sport does {CHAR} play?", "{CHAR} plays the sport of"),
        ("Who does {CHAR} play for?", "{CHAR} plays for"),
        "the NBA:basketball, the NHL:hockey, the NFL:football, the Yankees:baseball, the PGA:golf, "
        "Wimbledon:tennis",
    ),
    "month": (
        "{CHAR} was born on {cue}.",
        ("In which month was {CHAR} born?", "{CHAR} was born in the month of"),
        ("On which holiday was {CHAR} born?", "{CHAR} was born on"),
        "Christmas Day:December, Halloween:October, Valentine's Day:February, New Year's Day:January, "
        "Thanksgiving:November, Independence Day:July",
    ),
}

_OPENERS = [
    "That morning",
    "Later on",
    "By noon",
    "Before long",
    "In the evening",
    "Last week",
    "As usual",
    "Once again",
    "After a while",
    "On Monday",
    "For some time",
    "Now and then",
    "At first",
    "In the end",
    "The next day",
    "Meanwhile",
    "Soon after",
    "All the same",
    "Some days",
    "Without warning",
]
_EVENTS = [
    "the shop on the corner opened late",
    "the wind pushed leaves along the path",
    "a bus stopped outside the library",
    "the kettle took a long time to boil",
    "someone left the gate open",
    "the clock in the hall ran slow",
    "a letter arrived with no stamp",
    "the queue at the counter grew longer",
    "rain gathered in the gutter",
    "the meeting was moved to another room",
    "a neighbor swept the front steps",
    "the lights in the stairwell flickered",
    "the market was quieter than expected",
    "a box of old keys turned up in a drawer",
    "the river rose a little",
    "the lift was out of order",
    "a notice went up on the board",
    "the children walked home early",
    "a van blocked the narrow lane",
    "the shelves needed dusting",
    "a window rattled upstairs",
    "the train was a few minutes late",
    "the fence got a new hinge",
    "a few birds settled on the roof",
    "the phone rang twice and stopped",
    "the chairs were stacked by the wall",
    "a ladder leaned against the shed",
    "the road was closed for repairs",
    "the office ran out of envelopes",
    "fog hid the far end of the street",
    "a parcel waited by the door",
    "the heating came on by itself",
    "the museum changed its hours",
    "a coat was left on the bench",
    "the bridge was crowded with people",
    "the radio lost its signal",
    "a new sign appeared at the crossing",
    "the rent came due",
    "the garden needed water",
    "an umbrella stood drying in the porch",
]

_FACTS = [
    "The Eiffel Tower is in the city of:Paris",
    "The largest planet in the solar system is:Jupiter",
    "Romeo and Juliet was written by William:Shakespeare",
    "The theory of relativity is due to Albert:Einstein",
    "Water is made of hydrogen and:oxygen",
    "The day after Monday is:Tuesday",
    "The opposite of hot is:cold",
    "The month after March is:April",
    "The Mona Lisa was painted by Leonardo da:Vinci",
    "Bees make wax and:honey",
    "The largest ocean is the:Pacific",
    "The organ that pumps blood is the:heart",
    "The first president of the United States was George:Washington",
    "The highest mountain on Earth is Mount:Everest",
    "A young dog is called a:puppy",
    "The planet closest to the Sun is:Mercury",
]


def needles() -> list[Needle]:
    made = []
    for relation, (text, asked, copied, items) in _RELATIONS.items():
        for cue, answers in (item.split(":") for item in items.split(", ")):
            filled = text.replace("{cue}", cue)
            twin = Needle(filled, copied[0], (cue.removeprefix("the "),), copied[1], relation, names=_NAMES)
            made.append(Needle(filled, asked[0], tuple(answers.split("/")), asked[1], relation, twin, _NAMES))
    return made


def filler() -> list[str]:
    """Sentences about nothing, to be shuffled."""
    return [f"{opener}, {event}." for opener, event in product(_OPENERS, _EVENTS)]


def controls() -> dict[str, list[Prompt]]:
    """Questions that need no context: what the model knows, and one-digit sums."""
    cities = [item.split(":") for item in _RELATIONS["country"][3].split(", ")[:16]]
    facts = [(f"{city} is a city in the country of", country) for city, country in cities]
    sums = [
        (a, b) for a, b in product(range(1, 9), repeat=2) if a + b < 10 and (a, b) not in ((1, 2), (4, 4))
    ]
    return {
        "recall": [Prompt(text, (answer,)) for text, answer in (*facts, *(f.split(":") for f in _FACTS))],
        "arithmetic": [Prompt(f"1 + 2 = 3\n4 + 4 = 8\n{a} + {b} =", (f" {a + b}",)) for a, b in sums],
    }
