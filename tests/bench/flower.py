"""Times Flower's SecAgg+ on one client, and prints seconds as JSON.

Usage: flower.py LENGTH NEIGHBOURS THRESHOLD
"""

import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from flwr.common import ndarrays_to_parameters
from flwr.common.secure_aggregation.crypto.shamir import combine_shares, create_shares
from flwr.common.secure_aggregation.secaggplus_constants import Key

# The package hides this module behind its function of the same name.
mod: Any = importlib.import_module("flwr.client.mod.secure_aggregation.secaggplus_mod")

# The defaults of SecAggPlusWorkflow.
MODULUS = 2**32
SETTINGS = {
    Key.CLIPPING_RANGE: 8.0,
    Key.TARGET_RANGE: 2**22,
    Key.MOD_RANGE: MODULUS,
    Key.MAX_WEIGHT: 1000.0,
}


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The median time of `work`."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def client(length: int, neighbours: int, threshold: int) -> float:
    """Runs the four stages of `secaggplus_mod`, and counts none of the neighbours' work."""
    ids = list(range(1, neighbours + 1))
    states = [mod.SecAggPlusState(nid=nid) for nid in [0, *ids]]
    state = states[0]
    sizes = {Key.SAMPLE_NUMBER: len(states), Key.SHARE_NUMBER: len(states)}
    settings = SETTINGS | sizes | {Key.THRESHOLD: threshold}
    for other in states[1:]:
        mod._setup(other, settings)
    total = seconds(lambda: mod._setup(state, settings))

    keys = {str(each.nid): [each.pk1, each.pk2] for each in states}
    total += seconds(lambda: mod._share_keys(state, keys))

    # A channel's key serves both directions, and any shares cost the same to open.
    shares = state.rd_seed_share_dict[0], state.sk1_share_dict[0]
    texts = {nid: mod.share_keys_plaintext_concat(nid, 0, *shares) for nid in ids}
    sealed = [mod.encrypt(state.ss2_dict[nid], texts[nid]) for nid in ids]
    inbox = {Key.SOURCE_LIST: ids, Key.CIPHERTEXT_LIST: sealed}
    update = ndarrays_to_parameters([np.linspace(-1, 1, length, dtype=np.float32)])
    total += seconds(lambda: mod._collect_masked_vectors(state, inbox, 1, update))

    alive = {Key.ACTIVE_NODE_ID_LIST: [0, *ids], Key.DEAD_NODE_ID_LIST: []}
    return total + seconds(lambda: mod._unmask(state, alive))


def main(length: int, neighbours: int, threshold: int) -> dict[str, float]:
    """A whole client, and the library calls that `unmask_stage` repeats on the server."""
    private_key, public_key = mod.generate_key_pairs()
    key = mod.private_key_to_bytes(private_key)
    public = mod.public_key_to_bytes(public_key)
    seed = bytes(range(32))
    total = [np.zeros(length, np.int64)]

    def share(secret: bytes) -> list[bytes]:
        return create_shares(secret, threshold, neighbours + 1)

    def agree() -> None:
        mod.generate_shared_key(
            mod.bytes_to_private_key(key), mod.bytes_to_public_key(public)
        )

    def remove_mask() -> None:
        mask = mod.pseudo_rand_gen(seed, MODULUS, [(length,)])
        total[:] = mod.parameters_subtraction(total, mask)

    # The workflow combines every share that it gets. The fewest that would do are faster.
    seed_shares, key_shares = share(seed)[:threshold], share(key)[:threshold]
    clients = [client(length, neighbours, threshold) for _ in range(3)]
    return {
        "client": statistics.median(clients),
        "sharing": seconds(lambda: (share(seed), share(key)), 3),
        "mask": seconds(remove_mask, 100),
        "agreement": seconds(agree, 100),
        "rebuild_seed": seconds(lambda: combine_shares(seed_shares), 3),
        "rebuild_key": seconds(lambda: combine_shares(key_shares), 3),
    }


if __name__ == "__main__":
    print(json.dumps(main(*map(int, sys.argv[1:]))))
