"""Time per subject of the fast engine and its peers, on one thread and the same work.

python benchmarks/engines.py [COHORT]
"""

import sys
import time
import timeit

import numpy as np
import pandas as pd
import torch
from fastnode2vec import Graph, Node2Vec
from threadpoolctl import threadpool_limits

from cdonbd_lib import CDONBD, load_cohort
from cdonbd_lib.model import cbow, cdon, walks
from cdonbd_lib.model.fast import autoencoder as fast_cdon
from cdonbd_lib.model.fast import cbow as fast_cbow
from cdonbd_lib.model.fast import walks as fast_walks

MODEL = CDONBD()


def build_engine(train_cdon, random_walks, train_cbow):
    """Return a generator function that runs the method and yields the name of each step as it ends."""

    def run(connectome):
        weights = train_network(train_cdon, connectome)
        yield "CDON"
        walk_indices = random_walks(weights, MODEL.p, MODEL.q, MODEL.walks_per_node, MODEL.walk_length, 0)
        yield "walks"
        start = cbow.initialize_embeddings(len(weights), MODEL.dimensions, 0)
        train_cbow(walk_indices, start, MODEL.window, MODEL.negatives, MODEL.cbow_epochs, MODEL.cbow_rate, 0)
        yield "CBOW"

    return run


def train_network(train_cdon, connectome):
    start = cdon.initialize_autoencoder(len(connectome), cdon.get_default_n_hidden(len(connectome)), 0)
    trained = train_cdon(connectome, start, MODEL.activation, MODEL.cdon_epochs, MODEL.cdon_rate)
    return walks.compute_edge_weights(
        cdon.compute_bilinear_pool(trained.encoder), MODEL.negative_edges, MODEL.self_loops
    )


def run_fastnode2vec(connectome):
    weights = train_network(cdon.train_cdon, connectome)
    yield "CDON"
    edges = [(str(i), str(j), weights[i, j]) for i, j in np.argwhere(np.triu(weights))]
    graph = Graph(edges, directed=False, weighted=True, verbose=False)
    model = Node2Vec(
        graph,
        MODEL.dimensions,
        MODEL.walk_length,
        MODEL.window,
        MODEL.p,
        MODEL.q,
        use_skipgram=False,
        negative=MODEL.negatives,
        sample=0,
    )
    # Its epoch is one walk per node, drawn while it trains: this many gives the same number of tokens.
    model.train(MODEL.walks_per_node * MODEL.cbow_epochs, verbose=False)
    yield "walks and CBOW"


def measure_milliseconds(run, connectome):
    durations, previous_time = {}, time.process_time()
    for step in run(connectome):
        now = time.process_time()
        durations[step], previous_time = 1000 * (now - previous_time), now
    return durations | {"total": sum(durations.values())}


def describe_arithmetic_limits(regions):
    """Describe the time for each stage's arithmetic at the rate of a large matrix product on this core."""
    square = np.ones((1000, 1000), np.float32)
    rate = 2e9 / min(timeit.repeat(lambda: square @ square.copy(), timer=time.process_time, number=1, repeat=20))
    tokens = MODEL.cbow_epochs * MODEL.walks_per_node * MODEL.walk_length * regions
    hidden = cdon.get_default_n_hidden(regions)
    operations = {
        "CDON": MODEL.cdon_epochs * 2 * (2 * regions**2 * hidden + 4 * regions * hidden**2),
        "CBOW": tokens * MODEL.dimensions * (2 * (MODEL.window + 1) + 6 * (MODEL.negatives + 1)),
    }
    limits = ", ".join(f"{stage} {1000 * count / rate:.1f} ms" for stage, count in operations.items())
    return f"Arithmetic limits at {rate / 1e9:.0f} GFLOP/s: {limits}"


def main(cohort="simulated"):
    connectomes = load_cohort(cohort).connectomes
    runs = {
        "fast": build_engine(fast_cdon.train_cdon, fast_walks.sample_walks, fast_cbow.train_cbow),
        "torch + fastnode2vec": run_fastnode2vec,
        "reference": build_engine(cdon.train_cdon, walks.sample_walks, cbow.train_cbow),
    }
    torch.set_num_threads(1)
    with threadpool_limits(1):
        rows = [{"engine": name, **measure_milliseconds(run, z)} for z in connectomes[:8] for name, run in runs.items()]
        print(describe_arithmetic_limits(connectomes.shape[1]))
    table = pd.DataFrame(rows[len(runs) :]).groupby("engine", sort=False).median()  # the first subject warms up
    table["times fast"] = table["total"] / table.loc["fast", "total"]
    print(f"{cohort}, {connectomes.shape[1]} regions: median CPU ms per subject\n{table.round(1)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
