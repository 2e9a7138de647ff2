// The search of a Randori agent, over the ONNX file that `randori export` wrote.
//
//   import * as ort from "onnxruntime-web";
//   import { loadAgent } from "./randori-search.mjs";
//   const agent = await loadAgent(ort, modelBytes, dynamicsBytes); // The last is only MuZero's.
//   const { action, probabilities, value } = await agent.act(rules, state, { strength: 0.6 });
//
// `rules` has four functions, none of which may change `state`:
//   toMove(state)        the seat to move, or -1 if the game is over
//   legalActions(state)  a list of its actions
//   observe(state)       its observation, as a list that may be nested
//   step(state, action)  { state, rewards }, with a reward for each seat
// If `step` is random, add `chance: true`. Outcomes are then told apart by their JSON.

const OVER = -1;
const ARRAYS = { float32: Float32Array, float64: Float64Array, int8: Int8Array, uint8: Uint8Array,
  int16: Int16Array, uint16: Uint16Array, int32: Int32Array, uint32: Uint32Array, bool: Uint8Array }; // prettier-ignore

export async function loadAgent(ort, modelBytes, dynamicsBytes) {
  const model = await loadModel(ort, modelBytes);
  const { search, inputs } = model.about;
  const unknown = inputs.find(({ name }) => !["observation", "mask", "seat"].includes(name));
  if (!search || unknown) throw new Error("This needs an agent of plain observations, Discrete actions and no memory.");
  if (search.dynamics && !dynamicsBytes) throw new Error(`Give the bytes of ${search.dynamics} too.`);
  const dynamics = search.dynamics && (await loadModel(ort, dynamicsBytes));
  return { act: (rules, state, options = {}) => act(model, dynamics, rules, state, options) };
}

async function act(model, dynamics, rules, state, options) {
  const config = model.about.search;
  const { strength = 1, simulations = config.simulations, random = Math.random } = options;
  if (!(strength >= 0 && strength <= 1)) throw new Error(`strength is from 0 to 1, not ${strength}.`);
  if (!(simulations >= 0) || options.temperature < 0) throw new Error("simulations and temperature are at least 0.");
  if (simulations && !config.rule) throw new Error("simulations is for muzero and alphazero agents.");
  const size = simulations && Math.round(simulations ** strength);
  if (rules.toMove(state) === OVER) throw new Error("The game is over, so no one is to move.");
  const root = await realNode(model, rules, state, null);
  const expand = dynamics
    ? (node, action) => learnedChild(dynamics, config, node, action, random)
    : (node, action) => realChild(model, rules, node, action);
  const found = size ? await searchFrom(root, expand, size, config) : barePolicy(root);

  // Levels: the preferences are sampled at a temperature that rises as the strength falls.
  const own = options.temperature ?? (size || options.greedy || !config.samples ? 0 : 1);
  const temperature = own + config.temperature_scale * ((1 - strength) / strength) ** config.temperature_power;
  if (!temperature) return found;
  const preferences = root.edges.map((edge) => Math.log(size * found.probabilities[edge.action] + edge.prior));
  const best = Math.max(...preferences);
  const maxGap = strength < 1 ? config.max_preference_gap : Infinity;
  const weights = softmax(preferences.map((each) => -Math.min(best - each, maxGap) / temperature));
  let left = random();
  const chosen = root.edges.find((_, i) => (left -= weights[i]) < 0) ?? root.edges.at(-1);
  return { ...found, action: chosen.action, probabilities: spread(root, weights) };
}

function barePolicy(root) {
  const priors = root.edges.map((edge) => edge.prior);
  const { action } = root.edges[argmax(priors)];
  return { action, probabilities: spread(root, priors), value: root.values[root.seat] };
}

// Nodes. Values and rewards have an entry for each seat.

function newNode(seat, actions, priors, values, rewards, more) {
  const edges = actions.map((action) => ({ action, prior: priors[action], visits: 0, sum: 0, q: 0, children: new Map() }));
  return { seat, edges, values, rewards, width: priors.length, visits: 0, sum: 0, ...more };
}

async function realNode(model, rules, state, rewards) {
  const seat = rules.toMove(state);
  if (seat === OVER) return newNode(OVER, [], [], rewards.map(() => 0), rewards);
  const legal = [...rules.legalActions(state)].sort((a, b) => a - b);
  const mask = Array.from({ length: model.about.search.actions }, (_, action) => +legal.includes(action));
  const out = await model.run({ observation: rules.observe(state), mask, seat });
  const values = out.values ?? { [seat]: out.value[0] };
  return newNode(seat, legal, out.probabilities, values, rewards, { state, hidden: out.state, reach: 1 });
}

async function realChild(model, rules, node, action) {
  const { children } = node.edges.find((edge) => edge.action === action);
  if (children.size && !rules.chance) return children.get("");
  const { state, rewards } = rules.step(node.state, action);
  const key = rules.chance ? JSON.stringify([state, rewards]) : "";
  const weighted = Array.from(rewards, (reward) => reward * model.about.search.reward_weight);
  if (!children.has(key)) children.set(key, await realNode(model, rules, state, weighted));
  return children.get(key);
}

// MuZero's model is told no rules, so it weights each node by its chance of being reached.
async function learnedChild(dynamics, config, node, action, random) {
  const { children } = node.edges.find((edge) => edge.action === action);
  if (children.has(0) && !config.chance_codes) return children.get(0);
  const out = await dynamics.run({ state: node.hidden, action, seat: node.seat, draw: random() });
  const key = out.code?.[0] ?? 0;
  if (!children.has(key)) {
    const reach = node.reach * out.continues[0];
    const seat = reach < config.min_reach ? OVER : out.next_seat[0];
    const values = out.values.map((value) => value * reach);
    const rewards = out.rewards.map((reward) => reward * node.reach);
    const actions = [...out.probabilities.keys()];
    children.set(key, newNode(seat, actions, out.probabilities, values, rewards, { hidden: out.next_state, reach }));
  }
  return children.get(key);
}

// The search.

async function searchFrom(root, expand, simulations, config) {
  const [lows, highs] = [[...root.values], [...root.values]]; // Of each seat's Q-values so far.
  const range = (node) => Math.max(highs[node.seat] - lows[node.seat], config.min_q_range);
  const rule = config.rule === "puct" ? puct(config, range) : gumbel(config, range, root, simulations);

  async function simulate(node, simulation) {
    let returns = node.values;
    if (node.visits && node.seat !== OVER) {
      const edge = rule.select(node, simulation);
      const child = await expand(node, edge.action);
      const later = await simulate(child, simulation);
      returns = later.map((value, seat) => child.rewards[seat] + config.gamma * value);
      edge.visits += 1;
      edge.sum = returns.map((value, seat) => value + (edge.sum[seat] ?? 0));
      edge.sum.forEach((sum, seat) => {
        lows[seat] = Math.min(lows[seat], sum / edge.visits);
        highs[seat] = Math.max(highs[seat], sum / edge.visits);
      });
      edge.q = edge.sum[node.seat] / edge.visits;
    }
    node.visits += 1;
    node.sum += returns[node.seat] ?? 0;
    return returns;
  }

  for (let simulation = -1; simulation < simulations; simulation++) await simulate(root, simulation);
  const [policy, { action }] = rule.finish(root);
  const tried = root.edges.map((edge, i) => (edge.visits ? policy[i] + 1e-30 : 0));
  const value = sum(root.edges.map((edge, i) => tried[i] * edge.q)) / sum(tried);
  return { action, probabilities: spread(root, policy), value };
}

// AlphaZero's rule (Schrittwieser et al., 2020). An untried action has its node's mean value.
function puct(config, range) {
  return {
    select(node) {
      const growth = Math.log((node.visits + 19653) / 19652);
      const weight = range(node) * Math.sqrt(node.visits) * (config.prior_weight + growth);
      const score = (edge) => (edge.visits ? edge.q : node.sum / node.visits) + (weight * edge.prior) / (1 + edge.visits);
      return node.edges[argmax(node.edges.map(score))];
    },
    finish(root) {
      const most = Math.max(...root.edges.map((edge) => edge.visits));
      const best = root.edges[argmax(root.edges.map((edge) => (edge.visits === most ? edge.q : -Infinity)))];
      return [root.edges.map((edge) => edge.visits / (root.visits - 1)), best];
    },
  };
}

// Gumbel MuZero's rule (Danihelka et al., 2022), without the noise that only training needs.
function gumbel(config, range, root, simulations) {
  const schedule = []; // Sequential halving: the visits that each simulation's first action has had.
  let remaining = Math.min(root.edges.length, config.considered);
  const phases = Math.max(Math.ceil(Math.log2(remaining)), 1);
  for (let visits = 0; schedule.length < simulations; ) {
    const rounds = Math.max(Math.floor(simulations / (phases * remaining)), 1);
    for (let round = 0; round < rounds; round++) schedule.push(...Array(remaining).fill(visits++));
    remaining = Math.max(Math.floor(remaining / 2), Math.min(remaining, 2));
  }

  function improvedLogits(node) {
    const tried = node.edges.filter((edge) => edge.visits);
    const total = sum(tried.map((edge) => edge.visits));
    const weights = tried.map((edge) => edge.prior + 1e-30);
    const mean = total && sum(tried.map((edge, i) => weights[i] * edge.q)) / sum(weights);
    const mixed = (node.values[node.seat] + total * mean) / (1 + total);
    const scale = ((50 + Math.max(0, ...tried.map((edge) => edge.visits))) * config.q_weight) / range(node);
    return node.edges.map((edge) => Math.log(edge.prior + 1e-44) + (edge.visits ? scale * (edge.q - mixed) : 0));
  }

  function bestWith(logits, least, most) {
    return root.edges[argmax(root.edges.map(({ visits }, i) => (least <= visits && visits <= most ? logits[i] : -Infinity)))];
  }

  return {
    select(node, simulation) {
      const logits = improvedLogits(node);
      if (node === root) return bestWith(logits, schedule[simulation], schedule[simulation]);
      return node.edges[argmax(softmax(logits).map((p, i) => p * node.visits - node.edges[i].visits))];
    },
    finish() {
      const logits = improvedLogits(root);
      const most = Math.max(...root.edges.map((edge) => edge.visits));
      return [softmax(logits), bestWith(logits, Math.max(most - 1, 1), most)];
    },
  };
}

const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const argmax = (numbers) => numbers.reduce((best, each, i) => (each > numbers[best] ? i : best), 0);

function softmax(logits) {
  const largest = Math.max(...logits);
  const weights = logits.map((logit) => Math.exp(logit - largest));
  const total = sum(weights);
  return weights.map((weight) => weight / total);
}

// A number for every action, from one for each of the node's edges.
function spread(node, numbers) {
  const all = Array(node.width).fill(0);
  node.edges.forEach((edge, i) => (all[edge.action] = numbers[i]));
  return all;
}

// ONNX Runtime.

async function loadModel(ort, buffer) {
  const bytes = new Uint8Array(buffer);
  const about = readMetadata(bytes);
  const session = await ort.InferenceSession.create(bytes);
  async function run(given) {
    const feeds = {};
    for (const { name, type, shape } of about.inputs) {
      const numbers = flat(given[name]);
      const data = type === "int64" ? BigInt64Array.from(numbers, BigInt) : ARRAYS[type].from(numbers);
      feeds[name] = new ort.Tensor(type, data, [1, ...shape.slice(1)]);
    }
    const outputs = Object.entries(await session.run(feeds));
    return Object.fromEntries(outputs.map(([name, tensor]) => [name, Array.from(tensor.data, Number)]));
  }
  return { about, run };
}

const flat = (value) => (typeof value === "object" ? Array.from(value).flatMap(flat) : [Number(value)]);

// ONNX Runtime Web does not give a model's metadata. Randori's is the JSON that ends the file.
function readMetadata(bytes) {
  const text = new TextDecoder().decode(bytes.subarray(-(2 ** 18)));
  const start = text.lastIndexOf('{"description": ');
  if (start < 0) throw new Error("This is not a file as `randori export` wrote it.");
  return JSON.parse(text.slice(start));
}
