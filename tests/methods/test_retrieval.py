import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import lesion
from lesion.data.corpus.corpus import read_text
from lesion.data.prompts.prompt import Prompt
from lesion.data.tokens.encoder import Encoder
from lesion.data.tokens.examples import Example
from lesion.engine.forward.runner import running
from lesion.methods.retrieval import cache, finding
from lesion.methods.retrieval.contributions import Contributions
from lesion.methods.retrieval.inputs import RetrievalPrompts
from lesion.methods.retrieval.options import RetrievalOptions
from lesion.methods.retrieval.questions import QuestionSet
from lesion.methods.retrieval.ranking import Rankings
from lesion.methods.retrieval.scoring import Scores, of_trial
from lesion.papers.planted import word_tokenizer
from lesion.progress import SILENT
from lesion.report.repeat import command
from tests import tiny
from tests.needles import HAYSTACK, NEEDLES, find, network


@pytest.fixture(scope="module")
def found():
    questions = [{"context": f"w9 k{i} w10", "question": "?", "answer": f"w{i}"} for i in range(8)]
    return find(ablation="output", questions=questions, depths=(0.3, 0.4), cache=True)


def test_a_non_literal_head_is_first_where_token_matching_and_attention_miss_it(found):
    scores = found.tables["scores"].set_index("unit")
    assert list(found.tables["scores"])[:5] == ["unit", "rank", "score", "low", "high"]
    assert (scores.index[0], found.summary["heads"]) == ("L2H0", ["L2H0"])
    assert scores.loc["L2H0", "score"] == pytest.approx(3, abs=0.2)
    assert scores["score"].iloc[1] < 0.05
    assert scores.loc["L4H4", "attention"] == pytest.approx(scores.loc["L2H0", "attention"], abs=0.01)
    assert not scores["token_matching"].any()
    assert any("Token matching gives every head zero" in warning for warning in found.warnings)


def test_token_matching_finds_a_literal_head():
    needles = [row | {"answer": row["needle"]} for row in NEEDLES]
    result = find(network(literal=True), needles, holdout=0)
    matching = result.tables["scores"].set_index("unit")["token_matching"]
    assert matching["L2H0"] == matching["L4H4"] == 1
    assert result.summary["verdict"] == "not_validated"
    assert "Retrieval heads" in result.to_html()


def test_the_ablations_use_other_needles_and_single_the_head_out(found):
    trials, curves = found.tables["trials"], found.tables["ablation"].set_index(["ranking", "k"])
    assert not set(trials["needle"][trials["held_out"]]) & set(trials["needle"][~trials["held_out"]])
    assert (found.summary["verdict"], found.summary["accuracy"]) == ("confirmed", 1)
    assert curves.loc[[("none", 0), ("locos", 1), ("random", 1), ("bottom", 2)], "accuracy"].tolist() == [
        1,
        0,
        1,
        1,
    ]
    # Wilson's upper end for none of 4 needles, though there are 16 trials.
    assert curves.loc[("locos", 1), "accuracy_high"] == pytest.approx(1.96**2 / (4 + 1.96**2), abs=1e-4)
    assert "On your questions, the ablation takes accuracy from 100% to" in found.summary["finding"]
    assert found.summary["questions"]["none"] == 1 > 0.2 > found.summary["questions"]["locos"]
    assert found.tables["layers"]["patching"].idxmax() == found.tables["layers"]["score"].idxmax() == 2


def test_a_mean_query_does_not_harm_a_head_whose_query_is_constant():
    result = find(ablation="query")
    summary, scores = result.summary, result.tables["scores"]
    assert (summary["accuracy_ablated"]["locos"], summary["verdict"]) == (1, "inconclusive")
    assert "specific" not in finding.describe(summary | {"specific": "yes", "kept": {}}, scores)
    assert finding.describe(summary | {"accuracy_held_out": 0}, scores).endswith("too few to test this on.")


def test_one_group_needs_the_whole_cache(found, tmp_path):
    table = found.tables["cache"].set_index(["ranking", "n_groups"])
    assert table.loc[("locos", 2), "accuracy"] == 1 > 0.3 > table.loc[("locos", 0), "accuracy"]
    assert table.loc[("uniform", 2), "accuracy"] < 0.3
    assert table.loc[("uniform", 18), "kept"] == pytest.approx(table.loc[("locos", 18), "kept"], abs=0.04)
    # Three more tokens follow the haystack.
    stored = found.tables["trials"].query("held_out")["n_tokens"].mean() - 3
    assert table.loc[("locos", 0), "kept"] == pytest.approx((cache.FIRST + cache.RECENT) / stored)

    folder = lesion.load_result(found.save(tmp_path / "a")).save(tmp_path / "b") / "export"
    scores = json.loads((folder / "head_scores.json").read_text())
    assert list(scores) == [f"{layer}-{head}" for layer in range(6) for head in range(6)]
    assert min(scores.values()) == [0]
    assert max(scores, key=scores.get) == "2-0"
    parts = found.tables["scores"].set_index("unit").filter(regex="attention|matching").clip(lower=0)
    shares = (parts / parts.sum()).iloc[:, [0, -1]].sum(axis=1)
    by_name = {f"L{key.replace('-', 'H')}": score for key, [score] in scores.items()}
    assert by_name == pytest.approx(shares.to_dict())
    assert table.loc[("both", 2), "accuracy"] == 1
    mask = np.array(json.loads((folder / "kv_mask.json").read_text())["keep_whole"]["2"])
    assert (mask.shape, mask.sum(), mask[2, 0]) == ((6, 6), 2, True)
    assert {f"L{layer}H{head}" for layer, head in np.argwhere(mask)} == set(shares.nlargest(2).index)


def test_amplifying_a_head_rescues_the_trials_where_it_writes_too_little():
    model = network()
    # For odd keys it writes a third as much, and a filler word wins.
    model.transformer.h[2].attn.c_proj.weight.data[1:8:2] /= 3
    model.transformer.ln_f.bias.data[-1] = 1
    model.lm_head.weight.data[30, -2:] = 1.5
    result = find(model, ablation="output", trials=48, rescue=True, seed=1)
    failed, table = result.summary["rescue"], result.tables["rescue"].set_index(["ranking", "factor"])
    assert [failed["score_passed"], failed["score_failed"]] == pytest.approx([3, 1], abs=0.2)
    assert table.loc[("locos", 2), ["rescued", "kept"]].tolist() == [1, 1]
    assert table.loc[("random", 4), "rescued"] == 0
    assert "When retrieval fails" in result.to_html()


def test_the_report_shades_the_needle_and_draws_every_figure(found):
    tokens = found.tables["tokens"].query("unit == 'L2H0'")
    assert tokens["write"].idxmax() == tokens["read"].idxmax() == tokens["in_needle"].idxmax()
    assert set(found.figures()) == {"layers", "ablation", "questions", "cache"}
    assert "&lt;unk&gt;" in found.to_html()
    assert command(found).startswith("lesion.find_retrieval_heads(model, ")


def test_more_trials_of_the_same_needles_do_not_narrow_an_interval():
    model = network()
    model.transformer.h[2].attn.c_proj.weight.data[:8] *= torch.linspace(0.6, 1.4, 8)[:, None]
    result = find(model, trials=96, holdout=0)
    trials, top = result.tables["trials"], result.tables["scores"].iloc[0]
    by_needle = pd.Series(result.arrays["score"][2 * 6]).groupby(trials["needle"]).mean()
    assert len(by_needle) == result.summary["n_needles"] == 8
    low, high = stats.t.interval(0.95, 7, by_needle.mean(), by_needle.sem())
    assert top["high"] - top["low"] == pytest.approx(high - low, rel=0.2)


def test_repeated_needles_change_nothing(found):
    again = [row | {"needle": f" {row['needle']}"} for row in NEEDLES]
    result = find(needles=NEEDLES[:2] * 3 + NEEDLES + again, ablation="output", depths=(0.3, 0.4))
    for name in ("trials", "scores", "ablation"):
        pd.testing.assert_frame_equal(result.tables[name], found.tables[name])


def test_one_held_out_needle_confirms_nothing():
    result = find(needles=NEEDLES[:2], ablation="output")
    assert (result.summary["verdict"], result.summary["accuracy_ablated"]["locos"]) == ("inconclusive", 0)
    assert "inconclusive on so few needles" in result.summary["finding"]
    assert "One needle gives no interval" in result.to_html()


def test_the_finding_names_only_heads_that_write_the_answer_and_a_large_one_against_it(found):
    scores = pd.DataFrame({"unit": ["L1H0", "L1H1", "L1H2", "L1H3"], "score": [0.75, 0.25, 0, -2]})
    summary = found.summary | {"heads": ["L1H0", "L1H1", "L1H2"]}
    assert "are L1H0 and L1H1, with 100% of all" in finding.describe(summary, scores)
    assert "is L1H0, with 75% of all" in finding.describe(found.summary, scores)
    assert "L1H3 writes against the answer" in finding.describe(summary, scores)
    assert "No head writes" in finding.describe(summary, scores[2:])


def test_a_budget_that_passes_below_one_that_fails_is_not_enough():
    rows = [("locos", 0, 0.1, 1), ("locos", 1, 0.2, 0.5), ("locos", 2, 0.4, 0.95), ("none", 9, 1, 1)]
    table = pd.DataFrame(rows, columns=["ranking", "n_groups", "kept", "accuracy"])
    assert cache.least_needed(table, "locos") == 0.4


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_neo"])
def test_a_sliding_window_stores_only_what_it_sees(family):
    model = tiny.model(family)
    prompt = Prompt(" ".join(["w1"] * 22), ("k1",), spans={"haystack": (0, 59)})
    questions = QuestionSet(Encoder(model.tokenizer, False, None, 50), [prompt], begun=True, new_tokens=1)
    scores = Scores([0], *np.ones((3, 16, 1)), None)
    with running(model) as runner:
        table = cache.compress(runner, questions, Rankings(model, scores, None, 0), SILENT).tables["cache"]
    # Two layers store all 20 tokens and keep 12. The other two store and keep the last 3.
    assert table["kept"][0] == pytest.approx((12 + 3) / (20 + 3))


@pytest.mark.parametrize(
    ("settings", "reply"), [({"eos_token_id": [767]}, "5, 6,"), ({"stop_strings": "6"}, "5, 6")]
)
def test_a_reply_ends_where_the_model_ends_it(gpt2, monkeypatch, settings, reply):
    for name, value in settings.items():  # 767 is " 7".
        monkeypatch.setattr(gpt2.hf_model.generation_config, name, value)
    encoder = Encoder(gpt2.tokenizer, False, 1024, 50257)
    questions = QuestionSet(encoder, [Prompt("1, 2, 3, 4,", (" 7",))], begun=True, new_tokens=6)
    with running(gpt2) as runner:
        replies = questions.ask(runner, SILENT)
    assert (questions.texts(replies.tokens), replies.right.item()) == ([reply], 0)


def test_no_warning_quotes_the_haystack(gpt2):
    text = read_text(["The boat left for Japan. It was a calm day at sea. " * 30])
    options = RetrievalOptions(haystack=text, length=64, depths=0.5, trials=50, holdout=0)
    warnings = RetrievalPrompts(Encoder(gpt2.tokenizer, False, 1024, 50257), options).warnings
    assert warnings
    assert "Japan" not in " ".join(warnings)


def test_too_few_right_answers_rank_nothing(tmp_path):
    result = find(needles=[row | {"answer": f"w{(i + 1) % 8}"} for i, row in enumerate(NEEDLES)])
    assert (result.summary["verdict"], len(result.tables["scores"])) == ("too_few_passed", 0)
    assert "No heads were ranked" in lesion.load_result(result.save(tmp_path / "r")).to_html()
    with pytest.raises(lesion.LesionError, match="ranked no heads"):
        lesion.find_backups(lesion.wrap(network(), word_tokenizer()), primary=result)


def test_an_answer_that_needs_no_needle_ranks_nothing():
    result = find(
        needles=[row | {"needle": f"w{8 + i}", "question": row["needle"]} for i, row in enumerate(NEEDLES)]
    )
    assert (result.summary["verdict"], result.summary["accuracy_no_needle"]) == ("needle_unused", 1)


def test_the_heads_and_trials_go_on_to_a_backup_search():
    model = network(waking=["L5H1"])
    result = find(model, top=1, bos=True)
    onward = lesion.find_backups(lesion.wrap(model, word_tokenizer()), primary=result, progress=False)
    assert (onward.summary["primary"], onward.summary["backups"]) == (["L2H0"], ["L5H1"])
    assert onward.tables["prompts"]["prompt"].tolist() == result.tables["trials"]["prompt"].tolist()
    assert "primary=retrieval" in command(onward)


def test_the_contrast_rescales_the_rest_to_the_needles_length():
    example = Example(0, (7, 8, 9, 7, 5), spans=(("needle", (1, 2)),), after=(9,))
    reads = np.array([[[0, 0.1, 0.6, 0.3, 0, 0]], [[0.5, 0.2, 0.1, 0, 0, 0.2]]], dtype=np.float32)
    written, attended, matched = of_trial(example, [(4, 9), (5, 7)], Contributions(reads, 2 * reads))
    assert attended[0] == pytest.approx(((0.7 - 0.3 * 2 / 3) + (0.3 - 0.7 * 2 / 4)) / 2)
    assert written[0] == pytest.approx(2 * attended[0])
    # The second step attends to its token too, but outside the needle.
    assert matched[0] == 1 / 2


@pytest.mark.parametrize(
    ("answer", "before", "said"),
    [
        ("the Yankees", " In the end,", " the Yankees"),
        ("Ouagadougou", " It is", " Ouagadougou"),
        ("東京", " は", "東京"),
    ],
)
def test_every_token_of_the_answer_is_a_step_and_no_other(gpt2, answer, before, said):
    encoder = Encoder(gpt2.tokenizer, False, 1024, 50257)
    questions = QuestionSet(encoder, [Prompt("Answer:", (answer,))], begun=False)
    start, tokens = len(encoder.raw(f"Answer:{before}")) - 1, encoder.raw(said)
    assert questions.answer_steps(0, encoder.raw(before) + tokens + encoder.raw(".")) == list(
        enumerate(tokens, start)
    )


@pytest.mark.parametrize(
    ("same", "own", "specific"), [(0.9, 1, "yes"), (0.5, 0.9, "recalibrated"), (0.5, 0.5, "no")]
)
def test_the_worst_control_that_the_model_can_do_decides_specificity(same, own, specific):
    rows = [("recall", "needles", 1, same), ("recall", "own", 1, own), ("literal", "needles", 1, 0)]
    rows += [("arithmetic", mean, 0.1, 0) for mean in ("needles", "own")]
    table = pd.DataFrame(rows, columns=["task", "mean", "intact", "kept"]).assign(k=5)
    assert finding.judge_controls(table, 5)["specific"] == specific


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 3}, "'k[0-7]', needs 4 tokens with its question, and does not fit"),
        ({"length": 64}, "exceeds the model's context of 32"),
        ({"length": 32, "max_new_tokens": 12}, "no room for a reply of 12"),
        ({"haystack": ["w9 w10 w11"]}, "too short: it has 3 usable tokens"),
        ({"haystack": [HAYSTACK[0].replace("w8", "w3")]}, "already holds 'w3', the answer at item 4"),
        ({"needles": [{"needle": "k1", "question": "w1 ?", "answer": "w1"}]}, "in its own question"),
        ({"needles": [{"needle": "k1", "answer": "w1"}]}, "no 'question' at item 1"),
        ({"needles": None, "haystack": None, "length": 30}, "tokenizer has no token"),
        ({"depths": "0,50"}, "--depths cannot be '0,50'"),
        ({"trials": 10**9}, "from 1 to 100,000"),
        ({"top": [2.5]}, "whole numbers of heads"),
        ({"score": "tuned"}, "--score cannot be 'tuned'"),
        ({"literal": True}, "built-in needles"),
        ({"cache": True, "holdout": 0}, "need held-out trials"),
        ({"needles": NEEDLES[:1], "rescue": True}, "need held-out needles"),
        ({"length": "2,048"}, "write it without one"),
        ({"chat": True}, "no chat template"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(lesion.LesionError, match=message):
        find(**options)


def test_beside_the_users_needles_token_matching_ranks_on_literal_ones(gpt2):
    needles = [
        {"needle": f"Ann has {n} legs.", "question": "What is she?", "answer": f"a{n}"} for n in range(4)
    ]
    options = RetrievalOptions(needles, trials=4, length=64, haystack=["It rained all day long. " * 40])
    literal = RetrievalPrompts(Encoder(gpt2.tokenizer, False, 1024, 50257), options).literal
    assert len(literal.prompts) == 2
    for prompt, answers in zip(literal.prompts, literal.answers, strict=True):
        assert "It rained" in prompt.text
        assert answers[0] in prompt.text[slice(*prompt.spans["needle"])]
