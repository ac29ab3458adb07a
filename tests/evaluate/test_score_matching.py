"""Columns are matched to classes, and rows to rows, without guessing."""

import math

import numpy as np
import pandas as pd
import pytest

from crossent.evaluate import score
from crossent.evaluate.questions import QuestionError


@pytest.fixture
def csv(tmp_path):
    """Writes rows that are separated by blanks."""

    def write(text, name="p.csv"):
        (tmp_path / name).write_text("\n".join(text.split()).replace("~", " ") + "\n")
        return tmp_path / name

    return write


def loss(*probabilities):
    return pytest.approx(-np.log(probabilities).mean())


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


LOGITS = {"logits": True}
# The file, the options, and the probabilities of the true classes.
UNDERSTOOD = [
    (".pred_class,.pred_b,.pred_a,Kind a,.3,.7,a a,.4,.6,b", {}, [0.7, 0.4]),
    ("y,P(Gray~Fox),P(cat) gray.fox,.3,.7 CAT,.4,.6", {}, [0.3, 0.6]),
    ("y,bobcat_prob,cat_prob cat,.3,.7 bobcat,.4,.6", {}, [0.7, 0.4]),
    ("y,p10,p1,p0 0,.1,.2,.7 10.0,.5,.3,.2 1,.2,.2,.6", {}, [0.7, 0.5, 0.2]),
    ("y,p_1,p_-1 -1,.3,.7 1,.4,.6", {}, [0.7, 0.4]),
    ("y,True,False false,.3,.7 true,.4,.6", {}, [0.7, 0.4]),
    ("label,x,y,id y,.1,.7,.2 id,.4,.3,.3 x,.5,.4,.1", {}, [0.7, 0.3, 0.5]),
    ("sick,Class~True,Class~False False,.3,.7 True,.4,.6", {}, [0.7, 0.4]),
    ("y,C,C++,C# C++,.1,.7,.2 C#,.4,.3,.3", {}, [0.7, 0.3]),
    # A class that never occurs still counts, and other numbers do not.
    ("y,a,weight,b,never,fold a,.5,.15,.2,.3,0 b,.1,.25,.6,.3,0", {}, [0.5, 0.6]),
    ("y,a,b,rare a,.5,.499,.001 b,.398,.6,.002", {}, [0.5, 0.6]),
    ("y,a,b a,.3,.7 a,.4,.6", {}, [0.3, 0.4]),
    ("y,logit_a,logit_b,prob_a,prob_b a,2,0,.3,.7 b,3,0,.4,.6", {}, [0.3, 0.6]),
    ("y,logit_a,logit_b,prob_a,prob_b a,2,0,.3,.7 b,0,0,.4,.6", LOGITS, [sigmoid(2), 0.5]),
    ("id,y,a,b 7,a,2,0 8,b,-inf,3", LOGITS, [sigmoid(2), 1]),
    ("y,a,b,c a,0,0,0 b,0,0,0", {"prob": "a,b,c", **LOGITS}, [1 / 3, 1 / 3]),
    ("y,u,v 0,.3,.7 1,.4,.6", {"prob": ["v", "u"]}, [0.7, 0.4]),
    ("y,u,v a,.3,.7 b,.4,.6", {"classes": ["b", "a"]}, [0.7, 0.4]),
    ("y,p1,p2 0,.3,.7 1,.4,.6", {"classes": [0, 1]}, [0.3, 0.6]),
    # One column.
    ("y,age,prob 1,31.5,.3 0,40.5,.4", {}, [0.3, 0.6]),
    ("y,x0,x1,prob 1,2.5,3.1,.3 0,4.5,1.7,.4", {}, [0.3, 0.6]),
    ("y,prob_0 1,.3 0,.4", {}, [0.7, 0.4]),
    ("y,model yes,.3 No,.4", {"prob": "model"}, [0.3, 0.6]),
    ("id,y_true,y_pred,y_prob,fold 1,1,1,.8,0 2,0,1,.6,1 3,1,0,.3,1", {}, [0.8, 0.4, 0.3]),
    ("y_true,y_pred,y_prob 1,1,.8 0,1,.3 0,0,.2", {}, [0.8, 0.7, 0.8]),
    ("Survived,fold,pred,prob 1,0,1,.8 0,1,0,.3", {}, [0.8, 0.7]),
    ("label,is_male,p_fraud 1,0,.8 0,0,.3 0,1,.6 1,1,.4", {}, [0.8, 0.7, 0.4, 0.4]),
    ("y,y_hat 1,.8 0,.3", {}, [0.8, 0.7]),
    ("is_correct,p_correct 1,.8 0,.3", {}, [0.8, 0.7]),
    ("id,user_id,y,p 1,7,1,.8 2,7,0,.3", {}, [0.8, 0.7]),
    ("user_id,y,p 7,1,.8 7,0,.3", {"by": "user_id"}, [0.8, 0.7]),
    ("label,is_male,prob 1,0,.2 0,0,.3", {"by": "label"}, [0.2, 0.7]),
    ("y,p 1,.3 -1,.4", {}, [0.3, 0.6]),
    ("y,p_ham spam,.3 ham,.4", {}, [0.7, 0.4]),
    ("y,p spam,.3 ham,.4", {"positive": "Spam"}, [0.3, 0.6]),
    ("y,p ham,.3 ham,.4", {"positive": "spam"}, [0.7, 0.6]),
    ("y,logit 1,2 0,2 1,inf", LOGITS, [sigmoid(2), sigmoid(-2), 1]),
    ("y,p 0.25,.3 1,1", {}, [0.3**0.25 * 0.7**0.75, 1]),
    ("y,p 0.25,.3 1,.5", {"positive": 0}, [0.7**0.25 * 0.3**0.75, 0.5]),
]


@pytest.mark.parametrize(("text", "options", "probabilities"), UNDERSTOOD)
def test_understood(csv, text, options, probabilities):
    assert score(csv(text), **options).cross_entropy == loss(*probabilities)


REFUSED = [
    ("id,a,b 1,.3,.7", {}, "label=.*labels="),
    ("label,a,b ,.3,.7", {}, r"no labels.*label \(empty\)"),
    ("label,gold,a,b a,b,.3,.7", {}, "which of 'label', 'gold'"),
    ("y,a,b a,.3,.7", {"label": "z"}, "no column 'z'; it has 'y', 'a', 'b'"),
    ("y,a,b a,.3,.7", {"by": "z"}, "no column 'z'"),
    ("y,a,b,c a,1,2,3 b,1,2,3", LOGITS, "prob=.'a', 'b', 'c'.*prob=.'a', 'b'"),
    ("y,x0,x1,logit 0,1,2,3 1,1,2,3", LOGITS, "no label matches 'logit'"),
    ("y,m1_a,m1_b,m2_a,m2_b a,.3,.7,.5,.5 b,.3,.7,.5,.5", {}, "prob=.'m1_a', 'm1_b'.*prob=.'m2_a'"),
    ("y,u,v,w 0,.3,.6,.1 1,.4,.5,.1 2,.4,.5,.1", {}, "classes="),
    ('y,p a,"[.3,.7]" b,"[.3,.7]"', {}, "classes="),
    ('y,p 1,"[.3,.7]" 2,"[.3,.7]"', {}, "row 2.*classes="),
    ("y,p1,p2,p3 1,.3,.6,.1 0,.4,.5,.1 2,.4,.5,.1", {}, "row 2.*classes="),
    ("y,p spam,.3 ham,.4", {}, "positive="),
    ("y,pred,p spam,spam,.9 spam,ham,.7 ham,ham,.6", {}, "Pass predicted='pred'"),
    ("y,p_not_spam spam,.3 ham,.4", {}, "positive="),
    ("y,model_0 1,.3 0,.4", {}, "positive="),
    ("y,model yes,.3 no,.4", {}, "does not say that it predicts 'yes'"),
    ("playoff,won,prob 0,1,.3 0,0.5,.4", {}, "which of 'playoff', 'won'"),
    ("diagnosis,is_male,prob B,1,.3 M,0,.4", {}, "which of 'diagnosis', 'is_male'"),
    ("y,p_real 1,.9 0,.8 0,.7 1,.8", {}, "does not say that it predicts"),
    ("y_a,y_b,a,b,age 1,0,1.5,2.5,3.5 0,1,1.5,2.5,3.5", LOGITS, "no label matches 'age'"),
    ("y,prob " + "1,.9 0,.8 " * 20, {}, "never below one half"),
    ("y,of,prob " + "1,a,.1 1,b,.9 0,a,.8 0,b,.2 " * 2, {}, "each class in 'of', and no id"),
    ("y,of,prob " + "1,a,.1 0,a,.8 " * 600 + "1,b,.9 0,b,.2 " * 600, {}, "and no id"),
    ("y,z 1,2 0,2", LOGITS, "does not say that it predicts '1'"),
    ("target,acc 0,1 1,0", {}, "no column of probabilities"),
    ("y,p Win,.3 Lose,.4 Win,.6 Loss,.2", {}, "row 4: the label 'Loss' is one more"),
    ("y,p 1,.3 ,.4", {}, r"row 2: .*ignore=\[''\]"),
    ("y,p 1,.3", {"positive": 1, "kind": "true-class"}, "more than one option"),
    ("y,p,hit 1,.8,1 0,.7,2", {"correct": "hit"}, "row 2: '2' does not say"),
    ("y,p 1,.3 2,.4", {}, "positive="),
    ("y,p spam,.3 ham,.4", {"positive": "eggs"}, "the classes are 'ham', 'spam'"),
    ("y,m1,m2 yes,.3,.2 no,.4,.1", {}, "which of 'm1', 'm2'"),
    ("y,pred,confidence 0,0,.9 1,2,.8 2,2,.7", {}, "top-1"),
    ("y,pred,confidence 0,0,.9 1,0,.8", {}, "top-1"),
    ("y,a,b a,.3,.7 b,.3,.7 z,.3,.7", {}, "row 3: the label 'z'"),
    ("y,a,b a,.3,.7 ,.3,.7", {}, "row 2: the label in 'y' is empty"),
    ("y,p 0,.3 1,.3 ?,.3", {}, r"row 3: the label '\?'"),
    ("y,p a,.3 b,.3 NA,.3", {"positive": "a"}, "row 3: the label 'NA'"),
    ("y,pred,p 1,1, 0,0,.2 0,1,.7", {}, "row 1: 'p' is empty"),
    ("id,label,prob a1,yes,NA a2,no,.2 a3,yes,.7", {}, "row 1: 'prob' holds 'NA'"),
    ("y,a,b a,.3,.7 b,,.7", {}, "row 2: 'a' is empty"),
    ("y,a,b a,.3,.7 b,.3,n/a", {}, "row 2: 'b' holds 'n/a'"),
    ("y,a,b a,1,2 b,nan,1", LOGITS, "row 2: 'a' holds 'nan'"),
    ("y,a,b a,1,2 b,-inf,-inf", LOGITS, "row 2: every logit is -inf"),
    ("y,a,b a,2.5,-1.5 b,1,0", {}, "row 1: 2.5 .*logits=True"),
    ("y,p 1,.5 0,1.5", {}, "row 2: 1.5 .*logits=True"),
    ("y,a,b a,.31,.69 b,.3,.6", {}, "row 2: .*sum to 0.9,"),
    ("y,a,b a,30,70 b,40,60", {}, "percentages"),
]


@pytest.mark.parametrize(("text", "options", "message"), REFUSED, ids=lambda case: str(case)[:50])
def test_refused(csv, text, options, message):
    with pytest.raises(ValueError, match=message):
        score(csv(text), **options)


# The file, and for each reading that its question offers, the true classes' probabilities.
AS_GIVEN = [0.9, 0.8, 0.4, 0.7]
OFFERED = [
    ("label,pred,true_class_prob 1,1,.9 0,0,.8 1,0,.4 0,0,.7", [AS_GIVEN]),
    ("label,confidence,correct 1,.9,1 0,.8,1 1,.6,0 0,.7,1", [AS_GIVEN]),
    ("label,prob,is_correct 1,.9,1 0,.8,1 1,.4,0 0,.7,1", [AS_GIVEN, [0.9, 0.2, 0.4, 0.3]]),
    ("label,guess,prob 1,1,.9 0,0,.8 1,0,.4 0,0,.7", [AS_GIVEN, [0.9, 0.2, 0.4, 0.3]]),
    ("y,pred,pred_class_prob 1,1,.9 0,0,.8 1,0,.6 0,0,.7", [AS_GIVEN]),
    ("y,p_true 1,.9 0,.8", [[0.9, 0.8], [0.9, 0.2], [0.1, 0.8]]),
    (
        "y,pred,prob 1,1,.1 0,0,.8 1,0,.6 0,0,.7",
        [AS_GIVEN, [0.1, 0.2, 0.6, 0.3], [0.1, 0.8, 0.6, 0.7]],
    ),
    ("y,gold_prob a,.9 b,.8 c,.4", [[0.9, 0.8, 0.4]]),
    ("id,y,prob 1,1,.9 1,1,.8", [[0.9, 0.8]]),
    (
        "race,horse,prob,won u,a,.7,1 u,b,.3,0 v,a,.2,0 v,c,.8,1 w,b,.5,1 w,c,.5,0",
        [[0.7, 0.8, 0.5]] * 2,
    ),
]


@pytest.mark.parametrize(("text", "readings"), OFFERED)
def test_each_offer_gives_the_reading_that_it_claims(csv, text, readings):
    with pytest.raises(QuestionError) as question:
        score(csv(text))
    found = [score(csv(text), **way.options).cross_entropy for way in question.value.choices]
    assert found == [loss(*probabilities) for probabilities in readings]


def test_names_outrank_a_list_of_the_same_classes(csv):
    result = score(csv("y,dog,cat cat,.2,.8 dog,.7,.3"), prob="dog,cat", classes=["cat", "dog"])
    assert (result.cross_entropy, "by name" in result.notes[0]) == (loss(0.8, 0.7), True)


def test_mapping_is_reported(csv):
    result = score(csv("y,p_b,age,p_a,p_c a,.3,31,.7,0 b,.4,40,.6,0"))
    assert result.mapping == {"p_b": "b", "p_a": "a", "p_c": "c"}
    assert result.left_out == ["age"]


def test_rounded_rows_are_renormalised_and_counted(csv):
    result = score(csv("y,a,b,c a,.33,.33,.33 b,.5,.25,.25 c,.34,.34,.33"))
    assert result.renormalized_rows == 2
    assert result.cross_entropy == loss(1 / 3, 0.25, 0.33 / 1.01)


def test_groups_that_differ_only_in_spelling_get_a_note(csv):
    result = score(csv("y,p,city 1,.3,Oslo 0,.4,oslo 1,.2,Rome"), by="city")
    assert [group.name for group in result.groups] == ["Oslo", "Rome", "oslo"]
    assert "'Oslo' and 'oslo'" in result.notes[0]


def test_class_that_is_first_predicted_far_down(csv):
    text = "y,a,b,c,fold " + "a,.5,.5,0,0 b,.5,.5,0,0 " * 600 + "a,.5,.25,.25,1"
    result = score(csv(text))
    assert (result.cross_entropy, result.left_out) == (loss(0.5), ["fold"])


def test_fractions_that_begin_far_down(csv):
    result = score(csv("y,p " + "1,.25 " * 1200 + "0.5,.25"))
    assert result.cross_entropy == loss(*[0.25] * 1200, math.sqrt(0.25 * 0.75))


PREDICTIONS = "id,a,b 1,.1,.9 2,.2,.8 3,.3,.7"


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        ("id,author 3,b 1,a 2,b", {"on": "id"}),
        ("ID,author 3.0,b 1.0,a 2.0,b", {}),
        ("id,author 3,a 1,b 2,b", {"in_order": True}),
        ("author a b b", {}),
        ("id,a,b 3,0,1 1,1,0 2,0,1", {}),
        ("id,b,Usage,a 3,1,Public,0 1,0,Private,1 2,1,Public,0", {}),
    ],
)
def test_labels_in_a_second_file(csv, labels, options):
    result = score(csv(PREDICTIONS), labels=csv(labels, "y.csv"), **options)
    assert result.cross_entropy == loss(0.1, 0.8, 0.7)


def test_submission_whose_column_is_named_like_the_labels(csv):
    labels = csv("id,target,part 2,0,v 1,1,u", "y.csv")
    result = score(csv("id,target 1,.9 2,.2"), labels=labels, by="part")
    assert [(g.name, g.cross_entropy) for g in result.groups] == [
        ("u", loss(0.9)),
        ("v", loss(0.8)),
    ]


def test_ids_join_across_formats(csv, tmp_path):
    pd.DataFrame({"id": [3, 1, 2], "y": ["b", "a", "b"]}).to_parquet(tmp_path / "y.parquet")
    np.savez(tmp_path / "y.npz", id=[3.0, 1.0, 2.0], y=["b", "a", "b"])
    for name in "y.parquet", "y.npz":
        assert score(csv(PREDICTIONS), labels=tmp_path / name).cross_entropy == loss(0.1, 0.8, 0.7)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("id,y 1,a 3,b", r"p.csv, row 2: the id '2' is missing from .*y.csv"),
        ("id,y 1,a 2,a 4,a 3,b", r"y.csv, row 3: the id '4' is missing from .*p.csv"),
        ("id,y 1,a 2,a 3,b 2,b", "row 4: the id '2' is repeated from row 2"),
        ("id,y 1,a ,a 3,b", "row 2: the id is empty"),
        ("id,y 3,a 2,z 1,b", "y.csv, row 2: the label 'z'"),
        ("y a b", "has 3 rows, but .* has 2 labels"),
        ("y a b a b", "has 3 rows, but .* has 4 labels"),
        ("id 1 2 3", "found no labels"),
        ("id,a,b 1,0,1 2,1,1 3,0,1", "row 2.*one-hot"),
    ],
)
def test_rows_that_cannot_be_paired(csv, labels, message):
    with pytest.raises(ValueError, match=message):
        score(csv(PREDICTIONS), labels=csv(labels, "y.csv"))


def test_another_order_is_not_paired_by_position(csv):
    predictions = csv("photo,a,b u,.1,.9 v,.2,.8")
    result = score(predictions, labels=csv("photo,y v,a u,b", "y.csv"))
    assert (result.cross_entropy, result.joined_on) == (loss(0.9, 0.2), "photo")
    with pytest.raises(ValueError, match="'u' is missing"):
        score(predictions, labels=csv("photo,y v,a w,b", "y.csv"))


def test_ids_are_matched_across_spellings_only(csv):
    predictions = csv("customer,prob C-1,.9 C-2,.2")
    assert score(predictions, labels=csv("client,y c02,0 c01,1", "y.csv")).cross_entropy == loss(
        0.9, 0.8
    )
    with pytest.raises(ValueError, match="spelled alike"):
        score(predictions, labels=csv("client,y D-2,0 D-1,1", "y.csv"))


def test_against_checks_that_rows_are_the_same(csv):
    first, second = csv("y,a,b a,.1,.9 b,.2,.8"), csv("y,a,b b,.2,.8 a,.1,.9", "q.csv")
    with pytest.raises(ValueError, match=r"differ in the order of 'y'.*on="):
        score(first, against=second)
    with pytest.raises(ValueError, match=r"row 1: the label is 'b'.*on="):
        score(first, against=second, in_order=True)


def test_against_with_numbered_labels_and_groups(csv):
    first = csv("y,fold,0,1 0,1,0,0 1,2,0,0")
    result = score(
        first, against=csv("y,fold,1,0 0,1,0,2 1,2,2,0", "q.csv"), by="fold", logits=True
    )
    assert result.against.cross_entropy == loss(sigmoid(2))


@pytest.mark.parametrize("small_weights", [3, 70_000])
@pytest.mark.parametrize(
    ("small", "large", "mark"),
    [("1;0.8;900", "1;0.1;25,000", "comma"), ("1;0,8;900", "1;0,1;25.000", "point")],
)
def test_a_thousands_mark_in_any_row_is_refused(csv, small_weights, small, large, mark):
    rows = "y;prob;w " + f"{small} " * small_weights + large
    with pytest.raises(ValueError, match=f"the {mark} in the weight '25.000' may mark thousands"):
        score(csv(rows), weight="w")
    # Another weight shows that the mark is a decimal one.
    result = score(csv(f"{rows} {large[:-2]}"), weight="w")
    total = -900 * small_weights * math.log(0.8) - 50 * math.log(0.1)
    assert result.cross_entropy == pytest.approx(total / (900 * small_weights + 50))


def test_a_point_is_decimal_where_the_scores_have_one(csv):
    result = score(csv("y,prob,w 1,0.8,1.250 1,0.1,3.750"), weight="w")
    assert result.cross_entropy == loss(0.8, 0.1, 0.1, 0.1)


def test_a_confidence_beside_true_labels_can_be_scored(csv):
    path = csv("label,confidence 1,.9 0,.6")
    with pytest.raises(QuestionError) as first:
        score(path)
    options = first.value.choices[-1].options
    with pytest.raises(QuestionError) as second:
        score(path, **options)
    assert score(path, **options, **second.value.choices[0].options).cross_entropy == loss(0.9, 0.4)


def test_picking_a_confidence_does_not_make_it_the_positive_class(csv):
    with pytest.raises(QuestionError, match="never below one half"):
        score(csv("y,confidence " + "1,.9 0,.8 " * 20), label="y", prob="confidence")


def test_listed_classes_follow_the_keys_as_written(tmp_path):
    pd.DataFrame({"y": [0, 1], "p": [{"dog": 0.9, "cat": 0.1}, {"dog": 0.2, "cat": 0.8}]}).to_csv(
        tmp_path / "p.csv", index=False
    )
    assert score(tmp_path / "p.csv", classes=[0, 1]).cross_entropy == loss(0.9, 0.8)


def pipeline_output(probabilities, names):
    """Rows as a Hugging Face pipeline gives them, from the highest score down."""
    return [
        [{"label": names[k], "score": row[k]} for k in np.argsort(-row)] for row in probabilities
    ]


def test_listed_classes_follow_the_numbers_in_a_pipelines_names(tmp_path):
    p, letters = np.random.default_rng(0).dirichlet(np.ones(12), 12), list("abcdefghijkl")
    table = {"y": letters, "out": pipeline_output(p, [f"LABEL_{k}" for k in range(12)])}
    pd.DataFrame(table).to_parquet(tmp_path / "p")
    assert score(tmp_path / "p", classes=letters).cross_entropy == loss(*p.diagonal())


def test_one_hot_labels_follow_the_listed_classes_beside_a_pipelines_output(tmp_path):
    p, names = np.array([[0.9, 0.1], [0.2, 0.8]]), ["dog", "cat"]
    pd.DataFrame({"y": [[1, 0], [0, 1]], "out": pipeline_output(p, names)}).to_parquet(
        tmp_path / "p"
    )
    assert score(tmp_path / "p", classes=names).cross_entropy == loss(0.9, 0.8)


def test_one_hot_labels_follow_the_listed_classes_beside_named_columns():
    table = {"y": [[1, 0], [0, 1]], "p_cat": [0.1, 0.8], "p_dog": [0.9, 0.2]}
    assert score(table, classes=["dog", "cat"]).cross_entropy == loss(0.9, 0.8)


def test_a_column_of_classes_names_the_one_hot_labels_too(tmp_path):
    table = {"y": [[1, 0], [1, 0]], "classes": [["b", "a"], ["a", "b"]], "p": [[0.9, 0.1]] * 2}
    pd.DataFrame(table).to_parquet(tmp_path / "p")
    result = score(tmp_path / "p")
    assert (result.cross_entropy, [part.rows for part in result.classes]) == (loss(0.9), [1, 1])


def test_decimal_commas_in_either_file_make_a_point_doubtful(csv):
    with pytest.raises(ValueError, match="the point in the weight"):
        score(
            csv("id;prob 1;0,8 2;0,1"), labels=csv("id;y;w 1;1;25.000 2;1;8", "y.csv"), weight="w"
        )
    result = score(csv('y,prob,w,cost 1,.8,1.250,"1,250" 1,.1,3.750,8'), prob="prob", weight="w")
    assert result.cross_entropy == loss(0.8, 0.1, 0.1, 0.1)
    long = csv("id;of;prob;y;w 1;a;0,8;a;1.250 1;b;0,2;a;1.250 2;a;0,1;b;500 2;b;0,9;b;500")
    with pytest.raises(ValueError, match="the point in the weight"):
        score(long, class_column="of", weight="w")


@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_row_that_starts_with_a_hash_is_no_comment(csv, place):
    rows = ["the~a~.9~.1", "cat~b~.2~.8"]
    rows.insert(place, "#~a~.6~.4")
    result = score(csv(" ".join(["#~token~y~a~b", *rows])))
    assert result.cross_entropy == loss(0.9, 0.8, 0.6)
