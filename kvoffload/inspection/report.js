"use strict";
const ROW_PIXELS = 30;
const MOST_ROWS = 10;
const NARROWEST = 0.002; // of the chart's width; narrower siblings are drawn as one
const MOST_IN_A_GROUP = 100;
const RAMP = [[203, 216, 234], [250, 222, 140], [240, 140, 60], [178, 34, 44]];

const byId = (id) => document.getElementById(id);
const { stats, speeds, made_at: madeAt, boxes, bars } = JSON.parse(byId("data").textContent);
const count = (number) => number.toLocaleString("en-US");
const total = (list) => list.reduce((sum, box) => sum + box.bytes, 0);

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return power ? `${(bytes / 1024 ** power).toFixed(1)} ${"KMGT"[power - 1]}iB` : `${bytes} B`;
}

function duration(seconds) {
  const [length, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([least]) => seconds >= least) ?? [1, "s"];
  return `${Math.floor(seconds / length)} ${unit}`;
}

function add(parent, tag, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
}

function seconds(amount) {
  return Math.abs(amount) < 3600 ? `${amount.toFixed(2)} s` : `${(amount / 3600).toFixed(1)} h`;
}

function speedRows({ model, namespace, break_even: breakEven, tiers }) {
  const name = `${(model ?? "?").split("/").pop()} (${namespace.slice(0, 6)})`;
  const rates = [["prefill", breakEven], ...Object.entries(tiers)].filter(([, rate]) => rate);
  return rates.map(([what, rate]) => [`${what}, ${name}`, rate]);
}

function counted(...families) {
  return Object.entries(stats.counters).filter(([name]) => families.includes(name.split(".")[0]));
}

function drawFigures() {
  byId("about").textContent = `${stats.store}, ${new Date(madeAt).toISOString().slice(0, 16).replace("T", " ")} UTC`;
  const lookedUp = stats.counters["prompt_tokens.looked_up"];
  const hit = counted("hit_tokens").reduce((sum, [, tokens]) => sum + tokens, 0);
  const figures = [
    [size(stats.disk_bytes), `of ${size(stats.disk_size)}`],
    [count(stats.tokens), `tokens in ${count(stats.blocks)} blocks`],
    lookedUp ? [`${((100 * hit) / lookedUp).toFixed(1)}%`, "of prompt tokens hit"] : [count(hit), "tokens served"],
    [stats.stored_bytes ? `${(stats.raw_bytes / stats.stored_bytes).toFixed(2)}x` : "-", "compression"],
    [seconds(Object.values(stats.time_saved_seconds).reduce((sum, saved) => sum + saved, 0)), "of prefill saved"],
  ];
  for (const [figure, meaning] of figures) {
    const card = add(byId("figures"), "section");
    add(card, "strong", figure);
    add(card, "span", meaning).className = "faint";
  }
}

function drawBars(id, rows, format) {
  const largest = Math.max(Number.MIN_VALUE, ...rows.map(([, value]) => value));
  for (const [name, value] of rows) {
    const row = add(byId(id), "tr");
    add(row, "th", name).title = name;
    add(add(row, "td"), "div").style.width = `${(100 * Math.max(0, value)) / largest}%`;
    add(row, "td", format(value));
  }
  if (!rows.length) add(add(byId(id), "tr"), "th", "none").className = "faint";
}

const whole = { model: "All namespaces", bytes: 0, children: [] };
for (const box of boxes) {
  box.children = [];
  box.above = boxes[box.parent] ?? whole;
  box.above.children.push(box);
}
for (const box of [whole, ...boxes]) box.children.sort((a, b) => b.bytes - a.bytes);
whole.bytes = total(whole.children);
const most = (name) => Math.max(1, ...boxes.map((box) => box[name] ?? 0));
const extremes = { hits: most("hits"), age: most("age") };
let focus = whole;

function colours(box) {
  const by = byId("heat").value;
  if (box[by] === undefined) return ["#566073", "#fff"];
  const share = Math.log1p(box[by]) / Math.log1p(extremes[by]);
  const heat = (by === "hits" ? share : 1 - share) * (RAMP.length - 1);
  const step = Math.min(RAMP.length - 2, Math.floor(heat));
  const rgb = RAMP[step].map((from, at) => Math.round(from + (RAMP[step + 1][at] - from) * (heat - step)));
  return [`rgb(${rgb})`, heat > 2.4 ? "#fff" : "#1c2330"];
}

function label(box) {
  if (box.model !== undefined) return box.id ? `${box.model} (${box.id})` : box.model;
  const owner = box.from ? [] : [box.tenant && `tenant ${box.tenant}`, box.adapter];
  return [...owner, box.text ?? `${count(box.to - box.from)} tokens`].filter(Boolean).join(", ");
}

function description(box) {
  if (box.model !== undefined) return `${label(box)}: ${size(box.bytes)}`;
  const facts = [
    `Prefix ${box.id}: tokens ${count(box.from)} to ${count(box.to)}`,
    `${count(box.hits)} hits`,
    `last used ${duration(box.age)} ago`,
    `${size(box.bytes)} with all below it`,
    box.tenant && `tenant ${box.tenant}`,
    box.adapter && `adapter ${box.adapter}`,
  ];
  return facts.filter(Boolean).join(", ") + (box.text ? `\n${box.text.replace(/\s+/g, " ")}` : "");
}

function drawButton(text, detail, [background, color], left, width, row, target) {
  const button = add(byId("icicle"), "button", width > 0.04 ? text : "");
  const place = { left: `${100 * left}%`, width: `${100 * width}%`, top: `${row * ROW_PIXELS}px` };
  Object.assign(button.style, { background, color, ...place });
  button.setAttribute("aria-label", detail);
  button.onmouseenter = button.onfocus = () => (byId("detail").textContent = detail);
  button.onclick = () => target && zoom(target);
}

/** Returns how many rows of the chart are in use. */
function drawBox(box, left, row) {
  const share = (bytes) => bytes / focus.bytes;
  drawButton(label(box), description(box), colours(box), left, share(box.bytes), row, box);
  let rows = row + 1;
  if (rows === MOST_ROWS) return rows;
  let [smaller, smallerBytes] = box.left_out ?? [0, 0];
  const narrow = box.children.filter((child) => share(child.bytes) < NARROWEST);
  for (const child of box.children.slice(0, box.children.length - narrow.length)) {
    rows = Math.max(rows, drawBox(child, left, row + 1));
    left += share(child.bytes);
  }
  const narrowBytes = total(narrow);
  if (share(smallerBytes + narrowBytes) >= NARROWEST) {
    const text = `${count(smaller + narrow.length)} smaller prefixes`;
    const detail = `${text}: ${size(smallerBytes + narrowBytes)}`;
    const children = narrow.slice(0, MOST_IN_A_GROUP);
    const group = { model: `The largest ${children.length} of ${text}`, above: box, bytes: total(children), children };
    drawButton(text, detail, ["#8992a3", "#fff"], left, share(smallerBytes + narrowBytes), row + 1, narrowBytes && group);
    rows = Math.max(rows, row + 2);
  }
  return rows;
}

function zoom(box) {
  focus = box;
  const byHits = byId("heat").value === "hits";
  byId("cold").textContent = byHits ? "0" : `${duration(extremes.age)} ago`;
  byId("hot").textContent = byHits ? count(extremes.hits) : "now";
  byId("out").disabled = box === whole;
  byId("icicle").replaceChildren();
  if (whole.bytes) byId("icicle").style.height = `${drawBox(box, 0, 0) * ROW_PIXELS}px`;
  else byId("detail").textContent = "The store holds no blocks.";
}

drawFigures();
drawBars("saved", Object.entries(stats.time_saved_seconds).filter(([, saved]) => saved), seconds);
drawBars("speeds", speeds.flatMap(speedRows), count);
drawBars("declined", Object.entries(stats.loads_declined).filter(([, loads]) => loads), count);
drawBars("audits", Object.entries(stats.audits), count);
for (const [id, rows] of Object.entries(bars)) drawBars(id, rows, size);
drawBars("misses", counted("miss", "bypass").sort((a, b) => b[1] - a[1]), count);
byId("scale").style.background = `linear-gradient(to right, ${RAMP.map((rgb) => `rgb(${rgb})`)})`;
byId("heat").onchange = () => zoom(focus);
byId("out").onclick = () => zoom(focus.above);
zoom(whole);
