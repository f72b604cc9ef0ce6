"""The stated limits, and the thresholds that the guarantees quote."""

PAYLOAD_BYTES = 16 * 1024 * 1024
PAYLOAD_LEVELS = 100
EACH_ITEMS = 10_000
GRAPH_NODES = 10_000
NAME_LENGTH = 200
LABELS = 16  # of one run
LABEL_NAME_LENGTH = 64
LABEL_LENGTH = 200
ALL_RUNS = 2**31 - 1  # as many as `remember=True` reads
PRIORITY = 1_000_000  # and its negative

CRASHES_TO_SUSPECT = 2
CRASHES_TO_FAIL = 5
