// The page of `randori view`. Position n is the one after n moves.

const { games, player } = JSON.parse(byId("data").textContent);
let game = games[0];
let position = 0;

function openGame(index) {
  game = games[index];
  byId("slider").max = game.moves.length;
  const items = game.moves.map((move, i) => {
    const item = moveItem(move, `${i + 1}. Seat ${move.seat}`);
    if (move.analysis) item.append(element("small", {}, percent(move.analysis.played)));
    return Object.assign(item, { tabIndex: -1, onclick: () => go(i + 1) });
  });
  byId("moves").replaceChildren(...items);
  go(0);
}

function go(wanted) {
  position = Math.max(0, Math.min(wanted, game.moves.length));
  const move = game.moves[position - 1];
  const isLast = position === game.moves.length;
  drawFrame(game.frames[position], game.frames[position - 1]);
  const words = move ? [`Seat ${move.seat} played ${move.name}`, ...move.chance] : ["The start"];
  const text = [...words, ...(isLast ? [game.result] : [])].join(" · ");
  byId("status").replaceChildren(...(move ? [dot(move.seat)] : []), text);
  byId("slider").value = position;
  byId("first").disabled = byId("back").disabled = position === 0;
  byId("next").disabled = byId("last").disabled = isLast;
  [...byId("moves").children].forEach((item, i) => item.classList.toggle("current", i + 1 === position));
  byId("moves").scrollTop = (byId("moves").children[position - 1]?.offsetTop ?? 0) - 120;
  byId("advice").hidden = true;
  if (move?.analysis) {
    const { value, played, ranking } = move.analysis;
    const expects = value === null ? "" : ` It expected ${signed(value)} for seat ${move.seat}.`;
    drawRanking(`${player} on this move`, `It gave ${move.name} ${percent(played)}.${expects}`, ranking);
  }
}

const label = ({ row, moves, result }) => `Row ${row}: ${result}, ${moves.length} moves`;
byId("game").append(...games.map((each, i) => new Option(label(each), i)));
byId("game").onchange = () => openGame(Number(byId("game").value));
byId("slider").oninput = () => go(Number(byId("slider").value));
byId("first").onclick = () => go(0);
byId("back").onclick = () => go(position - 1);
byId("next").onclick = () => go(position + 1);
byId("last").onclick = () => go(Infinity);
document.onkeydown = (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (step && !event.target.matches("input, select")) go(position + step);
};
openGame(0);
