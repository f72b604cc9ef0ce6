"""The stated limits, and the thresholds that the guarantees quote."""

PAYLOAD_BYTES = 16 * 1024 * 1024
PAYLOAD_LEVELS = 100
EACH_ITEMS = 10_000
GRAPH_NODES = 10_000
NAME_LENGTH = 200

CRASHES_TO_SUSPECT = 2
CRASHES_TO_FAIL = 5
