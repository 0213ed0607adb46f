"""How the rules recognise what was said. Plain English patterns, which lean towards letting a write through."""

import re


def _any_of(*phrases: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{'|'.join(phrases)})\b", re.IGNORECASE)


ASSENT = _any_of(
    r"yes|yeah|yep|ok|okay|alright|absolutely|agreed?|approved?|confirm(?:ed)?|proceed|go ahead|go for it|do it",
    r"please do|sure(?![^.!?]{0,40}\bID\b)(?<!make sure)(?<!not sure)|that works|works for me",
    r"(?:looks?|sounds?|is|that.s|all) (?:good|great|fine|perfect|correct|right)",
)
# A turn that is about to agree, as in "No insurance, go ahead", does not match.
REFUSAL = re.compile(
    r"^\W*(?:no\W*$|(?:no[, ]+)?(?:wait|stop|hold on)\b)"
    r"|\b(?:do not|don.t|not) (?:want to |ready to )?(?:proceed|go ahead|confirm|book it|do it)\b",
    re.IGNORECASE,
)

HEALTH_OR_WEATHER = _any_of(
    r"health|medical\w*|sick\w*|ill|illness|unwell|(?:not|n.t) (?:been )?feel\w* (?:\w+ )?(?:well|good)",
    r"injur\w+|hospital\w*|surgery|doctor\w*|flu|covid\w*|fever|infection|pregnan\w+|broke\w* (?:my )?(?:leg|arm)",
    r"weather|\w*storms?|hurricane|blizzard|snow\w*|tornado\w*|flood\w*|fog",
)
# "It isn't for health or weather reasons" names both and claims neither.
DENIED_COVER = re.compile(
    r"(?:\b(?:no|not|neither)|n.t) (?:(?:a|any|an|for|about|due|to|because|of|related|have|really) ){0,4}"
    r"(?:health|medical|weather|sick|ill)\b(?:[\w -]{0,20} n?or (?:health|medical|weather))?",
    re.IGNORECASE,
)
AIRLINE_CANCELLED = _any_of(
    r"(?:airline|you|they) (?:\w+ ){0,2}cancell?ed|cancell?ed by",
    r"(?:was|were|got|been) (?:\w+ )?cancell?ed|flights? (?:\w+ )?is cancell?ed|cancell?ed flights?",
    r"airline.{0,3} cancell?ation|(?:experienced|had) an? (?:flight )?cancell?ation",
)
A_REASON = _any_of(
    r"reasons?|why|because|since|due to|so that|so I|as I|plans?|mistake\w*|accident\w*|instead|no longer|anymore",
    r"emergency|conflict\w*|duplicate\w*|overlap\w*|unable|can.?not|can.t|won.t|rebook\w*|delay\w*|changed?",
)

INSURANCE = _any_of(r"insur\w+")
PAYMENT = _any_of(r"cards?|pay\w*|visa|mastercard|refund\w*|(?:credit|gift)_card_\w+")

DELAY = _any_of(r"delay\w*|late|held up")
CANCELLATION = _any_of(r"cancell?ed|cancell?ations?")
COMPENSATION = _any_of(
    r"compensat\w+|certificates?|vouchers?|reimburs\w+|refund\w*|credit(?! card)|gesture|goodwill",
    r"make (?:it |this )?(?:up|right)|money back|for (?:the|my|this) (?:trouble|inconvenience)",
)
OFFER = _any_of(r"(?:offer|issue|send|give)\b[^.!?]{0,80}\b(?:certificate|voucher)")
