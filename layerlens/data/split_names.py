"""What the name of a file or a folder says about the split that it holds."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

# The words of Hugging Face `datasets`. Held-out data is chosen in this order.
TRAINING_WORDS = ("train", "training")
TEST_WORDS = ("test", "testing", "eval", "evaluation")
VALIDATION_WORDS = ("val", "validation", "valid", "dev")
HELD_OUT_WORDS = (*TEST_WORDS, *VALIDATION_WORDS)
SPLIT_WORDS = (*TRAINING_WORDS, *HELD_OUT_WORDS)

# As in `train-00000-of-00002-a09b74`, `train.part3`, `train_3` and `train3`.
SHARD_NUMBER = re.compile(
    rf"[-_.]\d+-of-\d+.*|(^|[-_.])(part|shard|chunk|batch)[-_.]?\d+.*|(^|[-_.]|(?P<word>{'|'.join(SPLIT_WORDS)}))\d+$",
    re.IGNORECASE,
)
COMPRESSION = re.compile(r"\.(gz|gzip|snappy|zstd)\b")
RUN_TOGETHER = re.compile(rf"\b({'|'.join(SPLIT_WORDS)})(set|data|images|labels)\b")


@dataclass(frozen=True)
class SplitName:
    """`seg_train` has the `word` "train", and the `other_words` {"seg"}. A name with no split word has the word ""."""

    word: str = ""
    other_words: frozenset[str] = frozenset()

    @property
    def is_training(self) -> bool:
        return self.word in TRAINING_WORDS

    @property
    def is_held_out(self) -> bool:
        return self.word in HELD_OUT_WORDS

    @property
    def is_bare(self) -> bool:
        """Whether the name is a split word and nothing else."""
        return bool(self.word) and not self.other_words

    def is_same_split(self, other: "SplitName") -> bool:
        return any(
            self.word in words and other.word in words for words in (TRAINING_WORDS, TEST_WORDS, VALIDATION_WORDS)
        )


def split_name(name: str) -> SplitName:
    """Of a folder, or of a path of folders, where the innermost split word counts."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    spaced = " ".join(re.findall(r"[^\W\d_]+|\d+", spaced))
    words = RUN_TOGETHER.sub(r"\1 \2", spaced).split()
    found = [word for word in words if word in SPLIT_WORDS]
    if not found:
        return SplitName()
    return SplitName(found[-1], frozenset(words) - {found[-1]})


def shard_group(file: str) -> str:
    """What the shards of one split share: their path up to the last split word, without shard number or suffix.

    Files with no split word in their path have the group "".
    """
    path = PurePosixPath(file)
    stem = PurePosixPath(COMPRESSION.sub("", path.name)).stem
    unnumbered = SHARD_NUMBER.sub(r"\g<word>", stem)
    names = [*path.parent.parts, unnumbered if split_name(unnumbered).word else stem]
    while names and not split_name(names[-1]).word:
        names.pop()
    return "/".join(names)
