"""Seeded filler that reads as English, since a real model answers word salad with more of it."""

WHO = ["The morning crew", "A volunteer", "The caterer", "Our carpenter", "The stage manager", "A neighbour"]
DID = ["swept", "repainted", "inspected", "tidied", "measured", "photographed", "decorated", "aired"]
WHAT = ["the main tent", "the ticket booth", "the kitchen", "the side stage", "the footbridge", "the cloakroom"]
WHEN = ["before breakfast", "during the rain", "after lunch", "late in the evening", "while the band rehearsed"]
HOW = [
    "and found nothing unusual",
    "and it took longer than planned",
    "and everyone seemed pleased with it",
    "although the light was poor",
    "and then put the tools away",
    "with some help from the others",
]


def prose(random, sentences):
    """About 19 tokens a sentence."""
    return " ".join(" ".join(map(random.choice, (WHO, DID, WHAT, WHEN, HOW))) + "." for _ in range(sentences))
