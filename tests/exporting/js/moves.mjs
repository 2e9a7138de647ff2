// Prints an exported agent's move in each position of a game of lines, such as Connect Four.
// Arguments: the export's folder, and a JSON file of { rows, columns, line, falls, options, lines }.

import { existsSync, readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";
import * as ort from "onnxruntime-web";

const [folder, job] = process.argv.slice(2);
const { rows, columns, line, falls, options, lines } = JSON.parse(readFileSync(job));
const { loadAgent } = await import(pathToFileURL(`${folder}/randori-search.mjs`));
const read = (name) => (existsSync(`${folder}/${name}`) ? readFileSync(`${folder}/${name}`) : undefined);
ort.env.wasm.numThreads = 1;
const agent = await loadAgent(ort, read("agent.onnx"), read("agent.dynamics.onnx"));

function run(cells, cell, down, across) {
  let [row, column, count] = [Math.floor(cell / columns), cell % columns, 0];
  while ((row += down) >= 0 && row < rows && (column += across) >= 0 && column < columns) {
    if (cells[row * columns + column] !== cells[cell]) break;
    count++;
  }
  return count;
}

const rules = {
  toMove: ({ seat, over }) => (over ? -1 : seat),
  legalActions: ({ cells }) => [...cells.keys()].filter((i) => cells[i] < 0 && (!falls || i < columns)),
  observe: ({ cells, seat }) => [seat, 1 - seat].map((owner) => cells.map((cell) => cell === owner)),
  step({ cells: before, seat }, action) {
    let cell = action;
    while (falls && before[cell + columns] < 0) cell += columns;
    const cells = before.with(cell, seat);
    const ways = [[0, 1], [1, 0], [1, 1], [1, -1]]; // prettier-ignore
    const won = ways.some(([a, b]) => run(cells, cell, a, b) + 1 + run(cells, cell, -a, -b) >= line);
    const rewards = [0, 1].map((each) => won * (each === seat ? 1 : -1));
    return { state: { cells, seat: 1 - seat, over: won || !cells.includes(-1) }, rewards };
  },
};

const found = [];
for (const moves of lines) {
  const start = { cells: Array(rows * columns).fill(-1), seat: 0, over: false };
  found.push(await agent.act(rules, moves.reduce((state, a) => rules.step(state, a).state, start), options));
}
console.log(JSON.stringify(found));
