"""A reporter that records its notes in a list."""

from capcli import Reporter


class RecordingReporter(list, Reporter):
    note = list.append
