"""The seven stages of the kill chain, and the one that each attack family belongs to."""

import re

# A family belongs to the first stage whose pattern it matches. Those that match no other are ends in themselves.
STAGES = {
    "reconnaissance": "scan|recon|analysis|dns|attempt$",
    "weaponization": "fuzz|generic",
    "delivery": "patator|brute|phishing",
    "exploitation": "exploit|heartbleed|sql|xss|shellcode|firefox",
    "installation": "infiltration$|backdoor|worm|download",
    "command and control": r"c&c|\bcc\d|\birc\b|^bot|beacon|torii|scenario_12",
    "actions on objectives": "",
}


def stage_of(family: str) -> int:
    return next(k for k, pattern in enumerate(STAGES.values()) if re.search(pattern, family, re.IGNORECASE))
