// The page of `randori play --web`. The server holds the game, and this shows its latest view.

const PAUSE_MS = 250; // Before each of the opponent's moves, so that the eye can follow.
const MAX_RANKED = 8;
let view = null;
let cells = new Map();
let clicked = []; // The cells so far, of a move that takes several clicks.
let showsAnalysis = false;
let isMoving = false; // So that a double click makes one move.

async function call(name, body = {}) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(`/game/${name}`, {
    method: "POST",
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    body: JSON.stringify({ version: view?.version, ...body }),
  }).catch(() => {
    throw new Error("The server does not answer. Is `randori play` still running?");
  });
  byId("login").hidden = response.status !== 401;
  const reply = await response.json();
  if (response.ok) return reply;
  throw Object.assign(new Error(reply.detail.replace(/^`\w+`: /, "")), { status: response.status });
}

function complain(text) {
  byId("problem").textContent = text ?? "";
  byId("problem").hidden = !text;
}

// Makes a call that gives a new view, and then waits for the opponent's moves.
async function update(name, body) {
  try {
    let latest = await call(name, body);
    while (!view || name === "view" || latest.version > view.version) {
      show(latest);
      if (latest.status !== "waiting") return;
      await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
      if (view !== latest) return; // An undo or a new game came first.
      name = "reply";
      latest = await call(name);
    }
  } catch (error) {
    if (error.status === 409) return update("view");
    // The server may have gone back to before the call. A reply that failed is not asked for again.
    if ([422, 500].includes(error.status) && !["reply", "view"].includes(name)) await update("view");
    if (error.status !== 401) complain(error.message);
  }
}

function show(latest) {
  const before = latest.moves.length > (view?.moves.length ?? Infinity) ? view.frame : null;
  if (!view) fillChoices(latest);
  if (view !== latest) isMoving = false;
  view = latest;
  clicked = [];
  const own = view.sides[view.side];
  cells = drawFrame(view.frame, before);
  byId("status").replaceChildren(dot(own[0]), statusText());
  byId("status").dataset.status = view.status;
  byId("caption").hidden = !view.result?.was_hidden;
  byId("undo").disabled = !view.can_undo;
  byId("hint").disabled = !view.can_advise;
  byId("advice").hidden = true;
  complain(view.problem);
  const who = (seat) => (own.includes(seat) ? "You" : view.seats > 2 ? `Seat ${seat}` : "Agent");
  byId("moves").replaceChildren(...view.moves.map((move) => moveItem(move, who(move.seat))));
  byId("moves").scrollTop = byId("moves").scrollHeight;
  offerCells();
  offerButtons();
  if (showsAnalysis && view.can_advise) advise(showAnalysis);
}

function fillChoices({ sides, side, levels, strength }) {
  byId("side").append(...sides.map((seats, i) => new Option(seats.join(", "), i, false, i === side)));
  byId("level").append(...levels.map(([s, name]) => new Option(name, s, false, s === strength)));
}

function statusText() {
  if (view.status !== "over") return view.status === "yours" ? "Your move" : "Thinking…";
  const { outcome, returns } = view.result;
  const words = { 1: "You win!", 0: "A draw.", "-1": "You lose." }[outcome] ?? "The game is over.";
  const own = view.sides[view.side].reduce((sum, seat) => sum + returns[seat], 0);
  return own === outcome ? words : `${words} Your return is ${Number(own.toPrecision(4))}.`;
}

const allClicks = () => (view.status === "yours" && view.frame.board?.clicks) || [];

// The ways to move that begin with the cells that have been clicked.
function openClicks() {
  return allClicks().filter((way) => clicked.every((place, i) => String(way.cells[i]) === place));
}

function offerCells() {
  const ways = openClicks();
  for (const [place, cell] of cells) {
    const next = ways.filter((way) => String(way.cells[clicked.length]) === place);
    const actions = new Set(next.map((way) => way.action));
    const kin = ways.filter((way) => actions.has(way.action) && way.cells[clicked.length]);
    const light = (isLit) => () => {
      for (const way of kin) cells.get(String(way.cells[clicked.length])).classList.toggle("lit", isLit);
    };
    cell.classList.toggle("open", next.length > 0);
    cell.classList.toggle("lit", next.length > 0 && clicked.length > 0);
    cell.classList.toggle("selected", clicked.includes(place));
    cell.onmouseenter = light(true);
    cell.onmouseleave = light(clicked.length > 0);
    cell.onclick = () => clickCell(place, next);
    cell.onkeydown = (event) => ["Enter", " "].includes(event.key) && clickCell(place, next);
    if (next.length) cell.setAttribute("tabindex", 0);
    else cell.removeAttribute("tabindex");
  }
}

function clickCell(place, ways) {
  clicked = ways.length ? [...clicked, place] : [];
  if (ways.length === 1 && ways[0].cells.length === clicked.length) return move(ways[0].action);
  offerCells();
  offerButtons();
}

// A button for each move that the board cannot make, or cannot tell from another.
function offerButtons() {
  const onBoard = new Set(allClicks().map((way) => way.action));
  const complete = openClicks().filter((way) => way.cells.length === clicked.length);
  const offered = ({ action }) => !onBoard.has(action) || complete.some((w) => w.action === action);
  const button = ({ action, name }) => {
    const made = element("button", { onclick: () => move(action) }, name);
    made.dataset.action = action;
    return made;
  };
  byId("actions").replaceChildren(...view.legal.filter(offered).map(button));
  byId("all-actions").lastChild.replaceChildren(...view.legal.map(button));
  byId("all-actions").hidden = !view.frame.board;
}

function move(action) {
  if (isMoving || view.status !== "yours") return;
  isMoving = true;
  update("move", { action }).finally(() => (isMoving = false));
}

async function advise(showAdvice) {
  const asked = view;
  try {
    const advice = await call("advice");
    if (view === asked) showAdvice(advice);
  } catch (error) {
    if (view === asked) complain(error.message);
  }
}

function showHint({ action }) {
  const places = allClicks().filter((way) => way.action === action).flatMap((way) => way.cells);
  for (const place of places) cells.get(String(place)).classList.add("hinted");
  for (const each of document.querySelectorAll(`[data-action="${action}"]`)) each.classList.add("hinted");
  const { name } = view.legal.find((each) => each.action === action);
  byId("status").lastChild.textContent = `Hint: ${name}`;
}

function showAnalysis({ probabilities, value }) {
  const ranking = view.legal.map(({ action, name }) => ({ name, probability: probabilities[action] }));
  ranking.sort((a, b) => b.probability - a.probability);
  const note = value === null ? "" : `It expects a return of ${signed(value)} for you.`;
  drawRanking("In your place, the agent prefers", note, ranking.slice(0, MAX_RANKED));
  const written = new Set();
  for (const { action, cells: places } of allClicks()) {
    const cell = cells.get(String(places[0]));
    if (places.length > 1 || written.has(action) || cell.children.length > 1) continue;
    written.add(action);
    if (probabilities[action] >= 0.005) {
      cell.append(shape("text", { class: "share" }, percent(probabilities[action])));
    }
  }
}

byId("setup").onsubmit = (event) => {
  event.preventDefault();
  update("new", { side: Number(byId("side").value), strength: Number(byId("level").value) });
};
byId("setup").onchange = () => view?.can_undo || byId("setup").requestSubmit();
byId("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  update("view");
};
byId("undo").onclick = () => update("undo");
byId("hint").onclick = () => advise(showHint);
byId("analysis").onclick = () => {
  showsAnalysis = !showsAnalysis;
  byId("analysis").setAttribute("aria-pressed", showsAnalysis);
  if (view) show(view);
};
update("view");
