"""What the callers say. The set for tuning and the set for the report share no speaker or sentence.

A `|` marks a pause inside a turn. Text between `[[` and `]]` is phonemes, for Piper.
"""

from typing import NamedTuple


class Texts(NamedTuple):
    voices: tuple[str, ...]
    recordings: tuple[str, ...]
    """Patterns for files of Debian's pocketsphinx-testdata."""
    whole: tuple[str, ...]
    hesitant: tuple[str, ...]
    numbers: tuple[str, ...]
    interruptions: tuple[str, ...]
    backchannels: tuple[str, ...]
    background: tuple[str, ...]


PHONEMES = {"Mm-hm.": "[[mˈm hˈm.]]", "Hmm.": "[[hˈmm.]]"}  # noqa: RUF001

TUNING = Texts(
    voices=("en_US-john-medium",),
    recordings=("librivox/*.wav",),
    whole=(
        "I would like a table for four people.",
        "What time do you close?",
        "Yes, please.",
        "Do you have anything without gluten?",
        "We will be there at about half past seven.",
        "No.",
        "My parcel has not arrived, and it was due on Monday.",
        "Can I pay by card?",
        "Put it under the name of Harris.",
        "That is all, thank you.",
        "How much does the large one cost?",
        "Tomorrow evening.",
    ),
    hesitant=(
        "Can I have the, um,|the mushroom soup?",
        "I was hoping to come on Friday, but,|Saturday would also work.",
        "There will be six of us, and,|one of them needs a high chair.",
        "So,|I think the order was wrong.",
        "I need to change my booking, because,|my train is late.",
        "The address is, uh,|twelve Mill Lane.",
        "If it is not too much trouble,|could we sit outside?",
        "We want two pizzas,|a salad,|and some water.",
    ),
    numbers=(
        "My number is four one five,|five five five,|zero one three two.",
        "You can reach me on two zero two,|five five five,|zero one eight seven.",
        "It's six four six,|five five five,|zero one nine four.",
        "Call me at three one two,|five five five,|zero one six one.",
    ),
    interruptions=(
        "Stop.",
        "No, that is the wrong day.",
        "Wait a moment.",
        "Sorry, can you say that again?",
        "Not that one.",
    ),
    backchannels=("Mm-hm.", "Yeah.", "Okay.", "I see.", "Oh, nice.", "Fair enough."),
    background=(
        "The committee met again in the spring and agreed to repair the old bridge.",
        "She told me that her brother had moved to the coast some years ago.",
        "Nobody expected the match to go on for quite so long in that heat.",
        "You have to leave the dough somewhere warm until it doubles in size.",
        "They painted the whole kitchen yellow and then changed their minds.",
        "Most of the passengers were asleep when the ferry reached the harbour.",
    ),
)

REPORT = Texts(
    voices=("en_US-ljspeech-medium", "en_GB-cori-high"),
    recordings=("cards/*.wav", "goforward.raw", "numbers.raw", "something.raw"),
    whole=(
        "I want to see a doctor this week.",
        "Is there a car park near the hotel?",
        "That sounds fine.",
        "Please cancel my subscription.",
        "When does the next bus leave for the airport?",
        "Correct.",
        "The internet has been down since early this morning.",
        "Could you send me a copy of the bill?",
        "A double room for three nights.",
        "I forgot my password.",
        "Who should I speak to about a refund?",
        "Next Tuesday.",
    ),
    hesitant=(
        "I am calling about my, uh,|my electricity bill.",
        "The screen turns on, and then,|it just goes black.",
        "Well,|the morning would be better.",
        "I could come in today, or,|maybe the day after.",
        "When I opened the box,|the charger was missing.",
        "Her name is, um,|Doctor Patel.",
        "I tried to log in, but,|it says my account is locked.",
        "I need a passport photo,|two copies,|and an envelope.",
    ),
    numbers=(
        "The phone number is seven one eight,|five five five,|zero one four six.",
        "My mobile is nine one seven,|five five five,|zero one two nine.",
        "Sure, eight zero eight,|five five five,|zero one seven three.",
        "Try five zero three,|five five five,|zero one five eight.",
    ),
    interruptions=(
        "Hold on.",
        "Actually, I meant the other account.",
        "Cancel that.",
        "Excuse me, I have a question.",
        "Slower.",
    ),
    backchannels=("Uh-huh.", "Right.", "Sure.", "Got it.", "Hmm.", "That's good."),
    background=(
        "After the storm the gardeners spent a week clearing branches from the paths.",
        "He always takes the early train because the later one is so crowded.",
        "The museum keeps its oldest maps in a cool room under the library.",
        "We thought about buying a boat but could never agree on the price.",
        "Her neighbours have been learning Italian for nearly three years now.",
        "Somebody left a green umbrella beside the piano after the concert.",
    ),
)
