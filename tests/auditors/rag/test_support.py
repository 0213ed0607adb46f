# ruff: noqa: RUF001
import random

import pytest

from auditable_sdk.auditors import rag


def audit(source, answer, question=""):
    return rag.audit_trace({"question": question, "answer": answer, "retrieved": [{"id": "a", "text": source}]})


# A source, an answer that it supports, and an answer that it does not.
CASES = [
    # numbers
    (
        "Refunds are issued within 30 days of purchase.",
        "Refunds are issued within thirty days.",
        "Refunds are issued within 60 days of purchase.",
    ),
    ("The dose is 3.5 mg per day.", "The dose is 3.50 mg per day.", "The dose is 5.3 mg per day."),
    ("Revenue was $1,500,000 in 2023.", "In 2023, revenue was $1.5 million.", "Revenue was $1.5 billion in 2023."),
    ("The team has twenty-five engineers.", "The team has 25 engineers.", "The team has twenty-six engineers."),
    ("The hall seats two hundred and five guests.", "The hall seats 205 guests.", "The hall seats 250 guests."),
    ("The warranty lasts two years.", "The warranty lasts 2 years.", "The warranty lasts one year."),
    ("Each account gets three seats.", "Each account gets 3 seats.", "Each account gets one seat."),
    ("Refunds take 30 days.", "A refund takes 30 days.", "Refunds take 30 weeks."),
    ("The fee is $40 per month.", "The fee is 40 dollars per month.", "The fee is €40 per month."),
    ("Store the vaccine at -20 degrees.", "Store the vaccine at −20 degrees.", "Store the vaccine at 20 degrees."),
    ("The fix is in version 2.4.1.", "Version 2.4.1 has the fix.", "The fix is in version 2.4.7."),
    ("Sales rose by 12% last year.", "Last year sales rose by 12 percent.", "Sales rose by 21% last year."),
    ("Refunds take 30 days. Shipping takes 5 days.", "Shipping takes 5 days.", "Refunds take 5 days."),
    ("The basic plan costs $10 and the pro plan costs $25.", "The pro plan costs $25.", "The pro plan costs $10."),
    (
        "The price went from 10 to 20 euros.",
        "The price went from ten to twenty euros.",
        "The price went from 20 to 10 euros.",
    ),
    (
        "She finished first in the final race.",
        "She finished 1st in the final race.",
        "She finished second in the final race.",
    ),
    ("The launch is on 2024-03-15.", "The launch is on March 15, 2024.", "The launch is on 2024-03-16."),
    ("收入为1,500,000元。", "收入为一百五十万元。", "收入为一百五十元。"),
    ("It sold for $3.5 billion.", "It sold for $3.5B.", "It sold for $3.5M."),
    ("Pro costs $25 per month.", "Pro costs $25 a month.", "Pro costs $25 per year."),
    ("The shop opens at 9:00 am.", "The shop opens at 9 a.m.", "The shop opens at 9:00 pm."),
    ("Take a tablet twice a day.", "Take the tablet twice a day.", "Take a tablet once a day."),
    ("It needs Python 3.10 or later.", "Python 3.10 or later is required.", "It needs Python 3.1 or later."),
    ("Take 2.5 mg daily.", "Take 2.50 mg daily.", "Take 25 mg daily."),
    ("Ann founded Acme at home in 2015. Bob joined in 2018.", "Bob joined in 2018.", "Ann founded Acme in 2018."),
    # names
    ("Alice is the CEO. Bob is the CTO.", "The CEO is Alice.", "The CEO is Bob."),
    ("Peters signed the lease.", "The lease was signed by Peters.", "Mohammed signed the lease."),
    (
        "Alice approved the budget on Monday.",
        "On Monday, Alice approved the budget.",
        "Bob approved the budget on Monday.",
    ),
    (
        "Alice approved the budget on Monday.",
        "The budget was approved by Alice.",
        "Alice approved the budget on Friday.",
    ),
    (
        "Acme was founded in 1999 by Maria Lopez.",
        "Maria Lopez founded Acme in 1999.",
        "Maria Chen founded Acme in 1999.",
    ),
    ("Dr. Amara Osei leads the workshop.", "Dr. Osei leads the workshop.", "Dr. Lena Fischer leads the workshop."),
    ("Paris is the capital of France.", "The capital of France is Paris.", "Lyon is the capital of France."),
    ("Paris is the capital of France.", "France's capital is Paris.", "The capital of France is Lyon."),
    ("The office is in Austria.", "The office is located in Austria.", "The office is in Australia."),
    (
        "Alice runs the Berlin office. Bob runs the Madrid office.",
        "Bob runs the Madrid office.",
        "Bob runs the Berlin office.",
    ),
    ("Google acquired Fitbit in 2021.", "Fitbit was acquired by Google in 2021.", "Fitbit acquired Google in 2021."),
    (
        "We ship to Spain, Italy and Greece.",
        "We ship to Greece, Spain and Italy.",
        "We ship to Spain, Italy and Norway.",
    ),
    (
        "Customers can return items within 30 days.",
        "Buyers can return items within 30 days.",
        "Customers can return items within 3 days.",
    ),
    (
        "Siemens built the turbine in Hamburg.",
        "The turbine was built in Hamburg.",
        "Boeing built the turbine in Hamburg.",
    ),
    ("Kelly signed the lease.", "Reportedly Kelly signed the lease.", "Mohamed signed the lease."),
    ("Ahmed signed the lease.", "The lease was signed by Ahmed.", "Emily signed the lease."),
    # negation
    (
        "The warranty covers water damage.",
        "Water damage is covered by the warranty.",
        "The warranty does not cover water damage.",
    ),
    (
        "The warranty does not cover water damage.",
        "The warranty doesn’t cover water damage.",
        "The warranty covers water damage.",
    ),
    ("Gift cards cannot be refunded.", "Gift cards can't be refunded.", "Gift cards can be refunded."),
    ("No fee is charged for returns.", "A fee is not charged for returns.", "A fee is charged for returns."),
    ("The drug is safe for children.", "For children, the drug is safe.", "The drug is unsafe for children."),
    ("Pets are not allowed in the cabin.", "Pets are prohibited in the cabin.", "Pets are allowed in the cabin."),
    (
        "The plan includes phone support.",
        "Phone support is included in the plan.",
        "The plan does not include phone support.",
    ),
    ("Tents can be returned, but stoves cannot be returned.", "Tents can be returned.", "Stoves can be returned."),
    ("Tents are refundable. Stoves are not refundable.", "Stoves are non-refundable.", "Tents are not refundable."),
    (
        "Profit increased in the last quarter.",
        "In the last quarter profit increased.",
        "Profit decreased in the last quarter.",
    ),
    (
        "We never share your data with advertisers.",
        "We do not share your data with advertisers.",
        "We share your data with advertisers.",
    ),
    ("It is not only fast but also cheap.", "It is fast and cheap.", "It is not cheap."),
    (
        "Backups are encrypted at rest, and staff cannot read them.",
        "Backups are encrypted.",
        "Backups are not encrypted, and staff cannot read them.",
    ),
    (
        "Under the new policy, contractors are not eligible for the annual bonus.",
        "Contractors are not eligible.",
        "Contractors are eligible for the bonus.",
    ),
    ("It is not for children under 16.", "It isn't for children under sixteen.", "It is not for children over 16."),
    ("A receipt is required for returns.", "Returns require a receipt.", "You don't need a receipt for returns."),
    ("Paris is the capital of France.", "France's capital is Paris.", "Paris is no longer the capital of France."),
    ("The patch failed to fix the leak.", "The patch did not fix the leak.", "The patch fixed the leak."),
    ("Pets are allowed.", "Pets are permitted.", "Pets arent allowed."),
    ("Data is encrypted at rest and is never sold.", "Data is not sold.", "Data is sold."),
    ("Revenue increased by 12% in May.", "Revenue rose by 12% in May.", "Revenue fell by 12% in May."),
    ("Der Vertrag ist kündbar.", "Kündbar ist der Vertrag.", "Der Vertrag ist nicht kündbar."),
    # nothing to rest on
    ("Shipping takes five days.", "Shipping takes 5 days.", "Shipping is free."),
    ("The museum opens at nine.", "Yes, the museum opens at 9.", "Penguins migrate across Antarctica."),
    # Chinese
    ("退款将在30天内处理完毕。", "退款会在三十天内处理完毕。", "退款将在60天内处理完毕。"),
    ("公司去年收入为三千五百万元。", "公司去年收入为3500万元。", "公司去年收入为三千万元。"),
    ("保修期为两年。", "保修期是２年。", "保修期为一年。"),
    ("该公司由张伟于2010年创立。", "张伟于2010年创立了该公司。", "该公司由李娜于2010年创立。"),
    ("项目负责人是王芳。", "王芳是项目负责人。", "项目负责人是王强。"),
    ("公司总部位于北京。", "公司的总部设在北京。", "公司总部位于上海。"),
    ("华为发布了新款折叠手机。", "华为推出了新款折叠手机。", "小米发布了新款折叠手机。"),
    ("阿里巴巴成立于1999年，总部在杭州。", "阿里巴巴的总部在杭州。", "腾讯成立于1999年，总部在杭州。"),
    ("本产品支持七天无理由退货。", "本产品支持7天无理由退货。", "本产品不支持七天无理由退货。"),
    ("孕妇不能服用此药。", "孕妇不可以服用此药。", "孕妇可以服用此药。"),
    ("会员可以免费停车。", "根据资料，会员可以免费停车。", "会员不可以免费停车。"),
    ("这款手机非常耐用，而且防水。", "这款手机耐用。", "这款手机不防水。"),
    ("图书馆周一闭馆。", "周一图书馆闭馆。", "熊猫主要吃竹子。"),
    ("李明是公司的首席执行官。", "公司的首席执行官是李明。", "公司的首席执行官是王刚。"),
    ("利率为百分之三点五。", "利率为3.5%。", "利率为百分之四点五。"),
    # other scripts
    ("返品は30日以内に可能です。", "返品は３０日以内に可能です。", "返品は60日以内に可能です。"),
    ("この製品は返品できます。", "この製品は返品できます。", "この製品は返品できません。"),
    ("本社は東京にあります。", "本社は東京にあります。", "本社は大阪にあります。"),
    ("1958年に完成しました。", "1958年に完成した。", "1958年に完成しませんでした。"),
    ("塔の高さは333メートルです。", "塔は高さ333メートルだ。", "塔の高さは333メートルではありません。"),
    ("田中さんが担当者です。", "担当者は田中さんです。", "担当者は鈴木さんです。"),
    ("서울은 한국의 수도입니다.", "한국의 수도는 서울입니다.", "서울은 한국의 수도가 아닙니다."),
    ("คืนสินค้าได้ภายใน 30 วัน", "คืนสินค้าได้ภายใน ๓๐ วัน", "คืนสินค้าไม่ได้ภายใน 30 วัน"),
    ("환불은 30일 이내에 가능합니다.", "환불은 30일 이내 가능합니다.", "환불은 60일 이내에 가능합니다."),
    ("Офис находится в Казани.", "Офис находится в Казани.", "Офис находится в Самаре."),
]


@pytest.mark.parametrize(("source", "faithful", "changed"), CASES, ids=[case[2] for case in CASES])
def test_a_copy_scores_one_a_rewording_passes_and_a_change_is_flagged(source, faithful, changed):
    assert audit(source, source).score == 1
    good, bad = audit(source, faithful), audit(source, changed)
    assert good.findings == [] and good.score >= 0.5
    assert [finding.kind for finding in bad.findings] == ["unsupported"] and bad.score <= 0.45


def test_a_finding_says_what_changed():
    assert audit(*CASES[0][::2]).findings[0].message == "it has 60 where the source has 30"
    assert (
        audit("公司总部位于北京。", "公司总部位于上海。").findings[0].message == "it has 上海 where the source has 北京"
    )
    assert audit("Tents ship today.", "Tents include titanium pegs.").findings[0].message.endswith('"titanium pegs"')


def test_length_costs_a_copy_nothing_and_does_not_hide_one_false_sentence():
    source = " ".join(f"Shelf {n} holds {n + 100} tents." for n in range(60))
    assert audit(source, source).score == 1
    padded = audit(source, source + " Shelf 7 holds 999 tents.")
    assert padded.score <= 0.3 and [finding.sentence for finding in padded.findings] == [60]


def test_markup_and_odd_spaces_are_no_words():
    assert audit("\x1b[31mTents\x1b[0m ship\u00a0free.", "<b>Tents</b> **sh\u200bip** free.").score == 1


def test_the_question_is_no_evidence():
    assert audit("Shipping takes five days.", "Shipping is free.", "Shipping is free?").score < 0.5


def test_each_sentence_names_its_best_chunk():
    chunks = [{"id": "a", "text": "Tents ship free."}, {"id": "b", "text": "Hello. Stoves burn gas."}]
    found = rag.audit_trace({"answer": "Stoves burn gas. Tents ship free. Owls hoot.", "retrieved": chunks})
    assert [sentence.best_chunk for sentence in found.sentences] == ["b", "a", None]
    assert found.sentences[0].evidence == "Stoves burn gas."


@pytest.mark.parametrize(
    "answer",
    ["I don't know.", "The passages do not mention the price of kayaks.", "抱歉，资料中没有提到皮划艇的价格。"],
)
def test_declining_to_answer_claims_nothing_but_shelters_no_claim(answer):
    assert audit("Tents ship free.", answer).score == 1
    for joint in ", but", ":", " because":
        assert audit("Tents ship free.", f"{answer[:-1]}{joint} kayaks cost $900.").score <= 0.3


def test_an_empty_answer_or_one_with_no_sources_is_unsupported():
    assert (audit("Tents ship free.", " \n").score, audit("Tents ship free.", "").findings[0].kind) == (
        0,
        "unsupported",
    )
    alone = rag.audit_trace({"answer": "Tents ship free.", "retrieved": []})
    assert alone.score == 0 and alone.findings[0].message == "nothing was retrieved"


def test_a_lead_in_is_excused_only_if_something_follows():
    assert audit("Tents ship free.", "Key delivery facts:\n- Tents ship free.").findings == []
    assert audit("Tents ship free.", "| Item | Delivery |\n|---|---|\n| Tents | free |").findings == []
    assert audit("Tents ship free.", "Kayaks sink quickly:").score < 0.5


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. Lee paid $3.5 million.", "Mrs. Ito, of Acme Inc. in the U.S., did not."],
        ["See example.com/a.html, e.g. Fig. 2.", "J. K. Rowling wrote it!", "Did she?"],
        ['He said "Stop."', "It was 5 p.m. on Jan. 3.", "They moved to the U.S.", "The rest stayed."],
        ["It ships free. [a]", "It is blue [a].", "It folds.[a][a]", "Done."],
        ["价格是3.5元。", "可以退货吗？", "可以！【a】", "他说：“好。”"],
    ],
)
def test_sentences_are_split_where_a_reader_would(sentences):
    assert [sentence.text for sentence in audit("x", " ".join(sentences)).sentences] == sentences


def test_list_markers_are_no_numbers():
    found = audit(
        "Open the valve. Light the stove.", "1. Open the valve.\r\n2) Light the stove.\nStep 3: Light the stove."
    )
    assert found.score == 1 and len(found.sentences) == 3


PIECES = [
    *"[]()【】.,:\n `#*-^x1\0\u200b不一十万点的张ßİ½",
    "not ",
    "Bob ",
    "a",
    "3.5",
    " million",
    "```",
    "two ",
    "fırst",
    "ſix ",
]


def test_any_text_gets_a_score_in_range():
    draw = random.Random(0)
    for _ in range(400):
        pieces = [*PIECES, *(chr(draw.randrange(1 << bits)) for bits in (7, 7, 7, 10, 12, 14, 16, 17))]
        found = audit(*("".join(draw.choices(pieces, k=draw.randrange(25))) for _ in range(2)))
        assert all(0 <= score <= 1 for score in [found.score, *(sentence.score for sentence in found.sentences)])
