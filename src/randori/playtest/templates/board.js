// The drawing of positions, moves and an agent's ranking. A game's words only ever become text.
"use strict";

const CELL = 100; // In the units of the SVG.
const COLOURS = 6;
const byId = (id) => document.getElementById(id);
const percent = (share) => `${Math.round(100 * share)}%`;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const dot = (seat) => element("span", { className: `dot seat-${seat % COLOURS}` });

// Draws `frame`, with a ring on each piece that `before` lacked. Returns the cells by "row,column".
function drawFrame(frame, before) {
  const cells = new Map();
  let drawn = element("pre", {}, frame.text ?? "");
  if (frame.picture) drawn = element("img", { src: frame.picture, alt: "The position" });
  if (frame.board) drawn = drawBoard(frame.board, before?.board, cells);
  byId("frame").replaceChildren(drawn);
  return cells;
}

function drawBoard(board, before, cells) {
  const isHex = board.shape === "hex";
  const [rows, columns] = [board.cells.length, board.cells[0].length];
  const radius = CELL / Math.sqrt(3);
  const rowStep = isHex ? 1.5 * radius : CELL;
  const top = isHex ? radius : CELL / 2;
  const width = CELL * (columns + (isHex ? (rows - 1) / 2 : 0));
  const height = 2 * top + rowStep * (rows - 1);
  const corners = [0, 1, 2, 3, 4, 5].map((i) => (i * Math.PI) / 3);
  const points = corners.map((a) => `${radius * Math.sin(a)},${radius * Math.cos(a)}`).join(" ");
  const svg = shape("svg", { viewBox: `-2 -2 ${width + 4} ${height + 4}`, width: 1.1 * width });

  board.cells.forEach((line, row) =>
    line.forEach(([seat, label], column) => {
      const x = CELL * (column + 0.5 + (isHex ? row / 2 : 0));
      const ground = isHex
        ? shape("polygon", { points, class: "ground" })
        : shape("rect", { x: -48, y: -48, width: 96, height: 96, rx: 12, class: "ground" });
      const transform = `translate(${x} ${top + row * rowStep})`;
      const cell = shape("g", { class: "cell", transform, "data-cell": `${row},${column}` }, ground);
      if (seat !== null) cell.append(shape("circle", { r: 37, class: `piece seat-${seat % COLOURS}` }));
      if (label) {
        const size = Math.min(46, 120 / [...label].length);
        cell.append(shape("text", { "font-size": size }, label));
      }
      const old = before?.cells[row]?.[column];
      cell.classList.toggle("changed", Boolean(old) && (old[0] !== seat || old[1] !== label));
      cells.set(`${row},${column}`, cell);
      svg.append(cell);
    }),
  );
  return svg;
}

function moveItem(move, who) {
  const chance = move.chance.map((event) => element("small", {}, event));
  return element("li", {}, dot(move.seat), `${who}: ${move.name}`, ...chance);
}

// Shows a title, a note, and a bar for each of `ranking`.
function drawRanking(title, note, ranking) {
  const rows = ranking.map(({ name, probability }) => {
    const filled = element("span");
    filled.style.width = percent(probability);
    return element(
      "tr",
      {},
      element("td", {}, name),
      element("td", { className: "wide" }, element("div", { className: "bar" }, filled)),
      element("td", { className: "number" }, percent(probability)),
    );
  });
  const parts = [element("h2", {}, title), element("p", { className: "soft" }, note)];
  byId("advice").replaceChildren(...parts, element("table", {}, ...rows));
  byId("advice").hidden = false;
}

const signed = (value) => `${value < 0 ? "−" : "+"}${Math.abs(value).toFixed(2)}`;
