"""Times mctx on the weights that search.py has saved. It runs in an environment with JAX."""

import functools
import json
import sys
import time

import jax
import jax.numpy as jnp
import mctx
import numpy as np

file, rule, with_model = sys.argv[1], sys.argv[2], sys.argv[3] == "model"
saved = {name: jnp.asarray(array) for name, array in np.load(file).items()}
SIMULATIONS, SECONDS = int(saved.pop("simulations")), float(saved.pop("seconds"))
ROOTS, ACTIONS = len(saved["states"]), saved["table"].shape[1] - 1


def perceptron(weights, name, inputs):
    hidden = jax.nn.relu(inputs @ weights[f"{name}_0"] + weights[f"{name}_0_bias"])
    return hidden @ weights[f"{name}_1"] + weights[f"{name}_1_bias"]


def read(outputs):
    return {"prior_logits": outputs[:, :ACTIONS], "value": outputs[:, ACTIONS]}


def step(weights, key, actions, states):
    if with_model:
        inputs = jnp.concatenate([states, jax.nn.one_hot(actions, ACTIONS)], axis=1)
        states = perceptron(weights, "dynamics", inputs)
        outputs = perceptron(weights, "prediction", states)
    else:
        states = (states * ACTIONS + actions + 1) % len(weights["table"])
        outputs = weights["table"][states]
    zeros = jnp.zeros(ROOTS)
    return mctx.RecurrentFnOutput(reward=zeros, discount=zeros + 0.99, **read(outputs)), states


def untried_at_the_mean(span, tree, node):
    """As in Randori's PUCT. With mctx's default its trees are twice as deep, and so slower."""
    tried = tree.children_visits[node] > 0
    return jnp.where(tried, tree.qvalues(node), tree.node_values[node]) / span


@jax.jit
def search(weights, key):
    states = weights["states"] if with_model else jnp.arange(ROOTS)
    outputs = perceptron(weights, "prediction", states) if with_model else weights["table"][states]
    root = mctx.RootFnOutput(embedding=states, **read(outputs))
    worths = functools.partial(untried_at_the_mean, jnp.ptp(root.value))
    policy = functools.partial(mctx.muzero_policy, dirichlet_alpha=1.0, qtransform=worths)
    policy = policy if rule == "puct" else mctx.gumbel_muzero_policy
    found = policy(weights, key, root, step, SIMULATIONS)
    return found.action, found.action_weights, found.search_tree.parents, outputs[:, ACTIONS]


keys = list(jax.random.split(jax.random.key(0), 16))
*_, parents, values = jax.block_until_ready(search(saved, keys[0]))  # Compiles.
times, began = [], time.perf_counter()
while time.perf_counter() - began < SECONDS:
    start = time.perf_counter()
    jax.block_until_ready(search(saved, keys[len(times) % len(keys)]))
    times.append(time.perf_counter() - start)
parents, depths = np.asarray(parents), np.zeros(parents.shape, int)
for node in range(1, SIMULATIONS + 1):
    depths[:, node] = depths[np.arange(ROOTS), parents[:, node]] + 1
found = {"rate": ROOTS * SIMULATIONS / np.median(times), "depth": depths.max(axis=1).mean()}
print(json.dumps(found | {"values": np.asarray(values).tolist()}))
