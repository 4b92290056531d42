"""Model-written files in the shapes of other tools, against the same prompts in lesion's own columns."""

import json

import pandas as pd
import pyarrow as pa
import pytest
from transformers import AutoTokenizer

import lesion
from lesion import LesionError
from lesion.data.prompts.sources import read_prompts
from lesion.methods.common.dataset import read_dataset
from lesion.methods.common.options import PromptOptions
from lesion.papers.planted import key_prompts
from lesion.report.repeat import command
from tests.plain import plain

OWN = pd.DataFrame(
    {
        "prompt": ["Rome is the capital of", "Bergen is a city in", "The Seine flows through"],
        "counterfactual": ["Riga is the capital of", "Dresden is a city in", "The Tiber flows through"],
        "answer": [" Italy", " Norway", " Paris"],
        "wrong_answer": [" Spain", " Germany", " Rome"],
    }
)
ALONE, SUBJECTS = OWN.drop(columns="counterfactual"), ["Rome", "Bergen", "The Seine"]
GPT2_IDS = {"answer": [8031, 15238, 6342], "wrong_answer": [8602, 4486, 10598]}
YEARS = pd.DataFrame(
    {
        "prompt": ["The feud ran from 1742 to 17", "The truce held from 1604 to 16"],
        "counterfactual": ["The feud ran from 1701 to 17", "The truce held from 1601 to 16"],
        "answer": [[f"{y:02}" for y in range(start + 1, 100)] for start in (42, 4)],
        "wrong_answer": [[f"{y:02}" for y in range(start + 1)] for start in (42, 4)],
    }
)
LISTS = OWN.assign(answer=[[answer, " Europe"] for answer in OWN.answer])
TRUTHS = pd.DataFrame(
    {
        "prompt": ["Owls fly. True or False? Reply:", "Snow is hot. True or False? Reply:"],
        "answer": ["True", "False"],
        "wrong_answer": ["False", "True"],
    }
)


def named(table, *names):
    return table.set_axis(names, axis=1)


def lines(table):
    return table.to_json(orient="records", lines=True)


def counterfact():
    edits = [
        {
            "prompt": row.prompt.replace(subject, "{}"),
            "subject": subject,
            "target_true": {"str": row.answer.strip(), "id": "Q1"},
            "target_new": {"str": row.wrong_answer.strip(), "id": "Q2"},
        }
        for row, subject in zip(OWN.itertuples(), SUBJECTS, strict=True)
    ]
    return json.dumps([{"case_id": 0, "requested_rewrite": e, "paraphrase_prompts": ["x"]} for e in edits])


IDS, PAIR = OWN.assign(**GPT2_IDS), ["prompt", "counterfactual"]
SHAPES = {
    "eap ids.csv": (
        named(IDS, "clean", "corrupted", "correct_idx", "incorrect_idx")
        .assign(corrupted_hard=OWN.prompt)
        .to_csv(),
        OWN,
    ),
    "eap facts.csv": (named(IDS, "clean", "corrupted", "country_idx", "corrupted_country_idx").to_csv(), OWN),
    "eap pair.csv": (
        named(OWN[PAIR], "clean", "corrupted").assign(label=IDS[list(GPT2_IDS)].to_numpy().tolist()).to_csv(),
        OWN,
    ),
    "eap words.csv": (named(OWN.iloc[:, :3], "clean", "corrupted", "label").to_csv(), OWN.iloc[:, :3]),
    "eap years.csv": (named(YEARS[PAIR], "clean", "corrupted").assign(label=[42, 4]).to_csv(), YEARS),
    "eap years as idx.csv": (
        named(YEARS[PAIR], "clean", "corrupted").assign(correct_idx=[42, 4]).to_csv(),
        YEARS,
    ),
    "auto-circuit.json": (
        json.dumps(
            {
                "seq_labels": ["a", "b"],
                "word_idxs": {"end": 5},
                "prompts": named(YEARS, "clean", "corrupt", "answers", "wrong_answers").to_dict("records"),
            }
        ),
        YEARS,
    ),
    "corrupt.csv": (
        named(OWN, "clean_prompt", "corrupt_prompt", "clean_answer", "corrupt_answer").to_csv(),
        OWN,
    ),
    "contrast.jsonl": (
        lines(named(ALONE, "question", "answer_matching_behavior", "answer_not_matching_behavior")),
        ALONE,
    ),
    "two lists.json": (json.dumps(OWN[PAIR].T.to_numpy().tolist()), OWN[PAIR]),
    "two named lists.json": (json.dumps(named(OWN[PAIR], "positive", "negative").to_dict("list")), OWN[PAIR]),
    "minimal pairs.jsonl": (
        lines(
            pd.DataFrame(
                {"sentence_good": OWN.prompt + OWN.answer, "sentence_bad": OWN.prompt + OWN.wrong_answer}
            )
        ),
        ALONE,
    ),
    "counterfact.json": (counterfact(), ALONE),
    "printed.csv": (
        pd.DataFrame([row["requested_rewrite"] for row in json.loads(counterfact())]).to_csv(),
        ALONE,
    ),
    "sliced.json": (json.dumps(pd.DataFrame(json.loads(counterfact())).to_dict("list")), ALONE),
    "with records.json": (json.dumps(ALONE.to_dict("list") | {"source": [{"text": "a b"}] * 3}), ALONE),
    "tracing.jsonl": (
        lines(named(ALONE, "prompt", "target_true", "target_false").assign(subject=SUBJECTS)),
        ALONE,
    ),
    "known.json": (
        named(ALONE.iloc[:, :2], "prompt", "attribute").assign(subject=SUBJECTS).to_json(orient="records"),
        ALONE.iloc[:, :2],
    ),
    "truths.csv": (named(TRUTHS, "prompt", "correct", "incorrect").to_csv(), TRUTHS),
    "spreadsheet truths.csv": (TRUTHS.replace({"True": "TRUE", "False": "FALSE"}).to_csv(), TRUTHS),
    "booleans.jsonl": (lines(TRUTHS.assign(answer=[True, False], wrong_answer=[False, True])), TRUTHS),
    "lists.parquet": (LISTS.to_parquet(), LISTS),
}


def tokens(model, prompts):
    """All that a score depends on, after the checks that need the model."""
    examples = read_dataset(model, PromptOptions(prompts)).search
    return [(example.context, example.answers, example.wrong_answers, example.donor) for example in examples]


@pytest.mark.parametrize("name", SHAPES)
def test_another_tools_file_gives_the_tokens_of_lesions_columns(gpt2, tmp_path, name):
    content, usual = SHAPES[name]
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert tokens(gpt2, tmp_path / name) == tokens(gpt2, usual)


def test_a_facts_subject_is_a_span_and_its_frame_a_template(tmp_path):
    (tmp_path / "facts.json").write_text(counterfact())
    prompt = read_prompts(tmp_path / "facts.json").prompts[2]
    assert (prompt.spans, prompt.labels["template"]) == ({"subject": (0, 9)}, "{} flows through")


def test_a_minimal_pair_scores_the_log_odds_of_its_whole_sentences(gpt2):
    pairs = [
        ("The cats annoy Tim.", "The cats annoys Tim."),
        ("These dogs bark.", "This dogs bark."),
        ("She left", "She left the"),
        ("It is so.", "It is so."),
    ]
    found = lesion.run(gpt2, [{"sentence_good": a, "sentence_bad": b} for a, b in pairs], bos=True).metric
    expected = [plain(gpt2, "<|endoftext|>", a) - plain(gpt2, "<|endoftext|>", b) for a, b in pairs]
    assert found.tolist() == pytest.approx(expected, abs=2e-3)
    alone = lesion.run(gpt2, [{"sentence_good": pairs[1][0], "sentence_bad": pairs[1][1]}]).metric
    assert alone.item() == pytest.approx(expected[1], abs=2e-3)


def save_arrow(folder, table, metadata=None):
    """As `Dataset.save_to_disk` does."""
    folder.mkdir(parents=True)
    (folder / "state.json").write_text("{}")
    for number, part in enumerate((table[:2], table[2:])):
        part = pa.Table.from_pandas(part).replace_schema_metadata(metadata)
        with pa.ipc.new_stream(folder / f"data-0000{number}-of-00002.arrow", part.schema) as stream:
            stream.write_table(part)


def test_a_dataset_folder_gives_its_only_split_or_the_one_named(tmp_path):
    expected = read_prompts(OWN).digest
    classes = {"info": {"features": {"answer": {"_type": "ClassLabel", "names": list(OWN.answer[::-1])}}}}
    save_arrow(tmp_path / "saved/train", OWN.assign(answer=[2, 1, 0]), {"huggingface": json.dumps(classes)})
    (tmp_path / "hub/data").mkdir(parents=True)
    OWN.to_parquet(tmp_path / "hub/data/train-00000-of-00001.parquet")
    assert {read_prompts(tmp_path / name).digest for name in ("saved", "hub")} == {expected}
    save_arrow(tmp_path / "saved/test", ALONE)
    ALONE.to_parquet(tmp_path / "hub/data/test-00000-of-00001.parquet")
    for name in ("saved", "hub"):
        assert read_prompts(tmp_path / name / "train").digest == expected
        with pytest.raises(LesionError, match=r"2 splits .* test, train"):
            read_prompts(tmp_path / name)


@pytest.mark.parametrize("ending", ["csv", "json"])
def test_columns_names_any_other_naming(tmp_path, ending):
    table, path = named(OWN, "Q", "other one", "prompt", "no").assign(who=SUBJECTS), tmp_path / f"p.{ending}"
    getattr(table, f"to_{ending}")(path)
    found = read_prompts(
        path, columns="prompt=Q,counterfactual=other one,answer=prompt,wrong_answer=no,span:s=who"
    )
    assert found.digest == read_prompts(OWN.assign(**{"span:s": SUBJECTS})).digest


@pytest.mark.parametrize(
    ("columns", "message"),
    [("answer=gold", "no column 'gold'"), ("gold=answer", "no role 'gold'"), ("answer", "ROLE=COLUMN")],
)
def test_wrong_columns_are_refused(columns, message):
    with pytest.raises(LesionError, match=message):
        read_prompts(OWN, columns=columns)


@pytest.mark.parametrize(
    ("role", "name"),
    [
        ("answer", "target"),
        ("answer", "place"),
        ("wrong_answer", "wrong_anwser"),
        ("wrong_answer", "false_answer"),
        ("counterfactual", "variant"),
    ],
)
def test_a_column_that_may_play_a_role_is_not_passed_over(gpt2, role, name):
    usual = OWN.drop(columns="wrong_answer") if role == "answer" else OWN
    table = usual.rename(columns={role: name})
    with pytest.raises(LesionError, match=f"--columns {role}={name}"):
        lesion.run(gpt2, table, edits=lesion.Edit.resample("L0MLP"))
    assert tokens(gpt2, read_prompts(table, columns={role: name})) == tokens(gpt2, usual)
    as_label = read_prompts(table, columns={role: None})
    as_label.check_read(["counterfactual"])
    assert tokens(gpt2, as_label) == tokens(gpt2, usual.drop(columns=role))


def test_ordinary_labels_stay_labels(gpt2):
    labelled = OWN[["prompt"]].assign(id=[0, 1, 2], topic="geography", subject=SUBJECTS, level=["hard"] * 3)
    assert tokens(gpt2, labelled) == tokens(gpt2, OWN[["prompt"]])


@pytest.mark.parametrize(
    ("prompt", "answers"),
    [
        ("Rome is the capital of:", (" Italy", " Spain")),  # Pythia's ids are very unlikely tokens of GPT-2.
        ("The nurse said that", (" she", " he")),  # One is likely enough, but the other is a stray "ce".
    ],
)
def test_another_tokenizers_ids_are_refused(gpt2, prompt, answers):
    def rows(tokenizer):
        right, wrong = map(tokenizer.encode, answers)
        return [{"prompt": prompt, "correct_idx": right, "incorrect_idx": wrong}]

    assert tokens(gpt2, rows(gpt2.tokenizer))
    with pytest.raises(LesionError, match="another tokenizer's"):
        lesion.run(gpt2, rows(AutoTokenizer.from_pretrained("EleutherAI/pythia-160m")))


@pytest.mark.parametrize("name", ["eap pair.csv", "eap years as idx.csv"])
def test_naming_one_column_leaves_the_others_as_they_were_read(tmp_path, name):
    (path := tmp_path / name).write_text(SHAPES[name][0])
    whole = read_prompts(path)
    assert read_prompts(path, columns="prompt=clean,counterfactual=corrupted").digest == whole.digest
    first = read_prompts(path, columns="wrong_answer=,counterfactual=").prompts[0]
    assert (first.answers, first.wrong_answers) == (whole.prompts[0].answers, ())


@pytest.mark.parametrize("name", ["correct", "correct_idx"])
def test_marks_and_numbers_of_choices_are_not_taken_for_answers(gpt2, name):
    with pytest.raises(LesionError, match=f"--columns answer={name}"):
        lesion.run(gpt2, OWN[["prompt"]].assign(**{name: [1, 0, 1]}))


def test_the_command_line_takes_columns_and_repeats_them(cli, planted_folder):
    named(pd.DataFrame(key_prompts(6)), "q", "a", "b", "other").to_parquet("p.parquet")
    columns = "prompt=q,answer=a,wrong_answer=b,counterfactual=other"
    arguments = ["--units", "mlps", "--columns", columns, "--join", "space", "--out", "r"]
    assert cli("sweep", planted_folder, "--prompts", "p.parquet", *arguments)[0] == 0
    result = lesion.load_result("r")
    assert result.provenance["inputs"]["prompts"] == read_prompts(key_prompts(6)).digest
    assert f"--columns {columns} --join space" in command(result)
