"""The report's list of samples."""

from layerlens.report.results import Results


def sample_list(results: Results) -> None:
    return None


class SampleList:
    pass
