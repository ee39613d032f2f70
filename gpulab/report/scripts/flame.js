// The flame graph. gpulab/analysis/flame.py describes its data.

const FLAME_ROW = 20;
const NARROWEST_FRAME = 0.0015;
const MOST_PICKED = 4;
const NOTHING_FOUND = "No frame matches. Only what has time in this graph is a frame.";
const FRAME_KINDS = {
  code: "The program's code",
  library: "Installed packages",
  framework: "Framework",
  thread: "Thread with no stack",
  module: "nn.Module",
  range: "NVTX range",
  operator: "Operator",
  kernel: "Kernel",
  copy: "Copy or memset",
};

// Folding a frame hands its children to its caller, where equal ones merge.
// A node's `members` are the numbers of the frames that it stands for.
function flameTree({ frames, nodes }, { showsFramework, byLine }) {
  const branch = (frame, parent) => ({
    ...frame, parent, depth: parent ? parent.depth + 1 : 0, children: new Map(), ns: 0, before: 0,
    members: new Set(),
  });
  const root = branch({ name: "All", kind: "other", file: "" }, null);
  const merged = [];
  for (const [parent, frame, ns, before] of nodes) {
    const [name, kind, file, line] = frames[frame];
    let node = merged[parent] ?? root;
    if (kind !== "framework" || showsFramework) {
      const key = JSON.stringify([name, kind, file, byLine && line]);
      if (!node.children.has(key)) {
        node.children.set(key, branch({ name, kind, file, byLine, lines: new Set() }, node));
      }
      node = node.children.get(key);
      node.members.add(frame);
      if (line) node.lines.add(line);
    }
    merged.push(node);
    for (let above = ns || before ? node : null; above; above = above.parent) {
      above.ns += ns;
      above.before += before;
    }
  }
  return root;
}

// A frame's name as the tables and the verdict have it.
function frameLabel([name, kind, file, line]) {
  if (kind === "kernel" || !file) return name;
  return `${file.split("/").pop()}${line ? `:${line}` : ""} ${name}`;
}

// The numbers of the frames that some typed text names. A whole label finds that alone.
function framesNamed({ frames, compares }, typed) {
  const plain = (text) => text.toLowerCase().replace(/\s+/g, " ").trim();
  let wanted = plain(typed).replace(/(\.\.\.|…)$/, "");
  // Lines move between two runs, so a comparison has a frame for a whole function.
  if (compares) wanted = wanted.replace(/^(?:\S*\/)?(\S+\.\w+)(?::\d+)? /, "$1 ");
  const having = (test) => [...frames.keys()].filter((number) => test(frames[number]));
  const whole = having((frame) =>
    frame[1] === "thread"
      ? wanted.includes(`thread ${plain(frame[0])}`)
      : frame[2] && plain(frameLabel(frame)) === wanted,
  );
  const inPart = (frame) => plain(`${frameLabel(frame)} ${frame[2]}:${frame[3]} `).includes(wanted);
  return !wanted ? [] : whole.length ? whole : having(inPart);
}

// The amount in and below some frames.
function amountUnder({ nodes }, chosen) {
  const sum = { ns: 0, before: 0 };
  const isUnder = [];
  for (const [parent, frame, ns, before] of nodes) {
    isUnder.push(isUnder[parent] || chosen.has(frame));
    if (isUnder.at(-1)) Object.assign(sum, { ns: sum.ns + ns, before: sum.before + before });
  }
  return sum;
}

function drawFlame(root, graph) {
  const [frames, search, output, picked] = [".frames", "input", "output", ".picked"].map((selector) =>
    root.querySelector(selector),
  );
  const [framework, lines, reset] = ["framework", "lines", "reset"].map((name) =>
    root.querySelector(`[name=${name}]`),
  );
  // A comparison gives room to what is gone as well as to what is new.
  const size = (node) => node.ns + node.before;
  const widestFirst = (node) => [...node.children.values()].sort((a, b) => size(b) - size(a));
  let tree, zoomed, buttons;
  let found = new Set();

  const inUnits = graph.unit === "bytes" ? format.bytes : format.time;
  const amountOf = ({ ns, before }) =>
    graph.compares
      ? `${inUnits(before)} before, ${inUnits(ns)} after`
      : `${inUnits(ns)}, ${format.share(ns / (tree.ns || 1))} of all`;

  function colour(node) {
    if (!graph.compares) return `var(--${node.kind})`;
    const change = (node.ns - node.before) / Math.max(node.ns, node.before, 1);
    const strength = Math.round(100 * Math.min(1, 2 * Math.abs(change)));
    return `color-mix(in srgb, var(--${change > 0 ? "slower" : "faster"}) ${strength}%, var(--other))`;
  }

  function describe(node) {
    const numbers = [...(node.lines ?? [])].sort((a, b) => a - b).join(", ");
    return [node.name, amountOf(node), node.file !== node.name && node.file + (numbers && `:${numbers}`)];
  }

  const matches = (node) => [...node.members].some((number) => found.has(number));
  // A match is drawn however narrow it is.
  const leadsToMatch = (node) =>
    found.size > 0 && found.size <= MOST_PICKED && (matches(node) || [...node.children.values()].some(leadsToMatch));

  function place(node, left, width, className = "") {
    const [line] = node.byLine ? node.lines : [];
    const label = line ? `${node.name}:${line}` : node.name;
    const button = element("button", { className, tabIndex: node === zoomed ? 0 : -1 });
    button.ariaLabel = `${label}, ${describe(node)[1]}`;
    if (width > 0.02) button.append(label);
    button.classList.toggle("match", matches(node));
    button.style.setProperty("--colour", colour(node));
    Object.assign(button.style, {
      top: `${node.depth * FLAME_ROW}px`, left: `${100 * left}%`, width: `${100 * width}%`,
    });
    button.onclick = () => zoom(node);
    button.onkeydown = (event) => move(event, node);
    tooltip.attach(button, () => describe(node));
    buttons.set(node, button);
  }

  function placeBelow(node, left) {
    const width = node === zoomed ? 1 : size(node) / size(zoomed);
    if (!(width >= NARROWEST_FRAME || (width && leadsToMatch(node)))) return;
    place(node, left, width);
    for (const child of widestFirst(node)) {
      placeBelow(child, left);
      left += size(child) / size(zoomed);
    }
  }

  function draw() {
    buttons = new Map();
    for (let node = zoomed.parent; node; node = node.parent) place(node, 0, 1, "above");
    placeBelow(zoomed, 0);
    const depth = [...buttons.keys()].reduce((deepest, node) => Math.max(deepest, node.depth), 0);
    frames.style.height = `${(depth + 1) * FLAME_ROW}px`;
    frames.replaceChildren(...buttons.values());
    reset.disabled = zoomed === tree;
    const matched = found.size ? `Matches: ${amountOf(amountUnder(graph, found))}` : NOTHING_FOUND;
    output.value = search.value.trim() ? matched : amountOf(zoomed);
  }

  function pick(facts, members) {
    const links = [...members].map((number) => [frameLabel(graph.frames[number]), graph.subjects[number]]);
    showPicked(picked, facts, [...new Map(links)].slice(0, MOST_PICKED));
  }

  // Shows the matches, though that takes framework frames or a frame for each line.
  function find(numbers, isOneLine) {
    const isShown = (number) => graph.frames[number][1] !== "framework";
    if (numbers.length && !numbers.some(isShown)) framework.checked = true;
    if (isOneLine && numbers.some((number) => graph.frames[number][3])) lines.checked = true;
    found = new Set(numbers.filter((number) => framework.checked || isShown(number)));
    rebuild();
    pick([], found.size <= MOST_PICKED ? found : []);
  }

  function zoom(node) {
    tooltip.hide();
    zoomed = node;
    draw();
    pick(node.parent ? describe(node).slice(0, 2) : [], node.members);
    buttons.get(node).focus({ preventScroll: true });
  }

  function move(event, node) {
    if (event.key === "Escape") return zoom(tree);
    const row = [...buttons.keys()].filter((other) => other.depth === node.depth);
    const targets = {
      ArrowUp: node.parent,
      ArrowDown: widestFirst(node).find((child) => buttons.has(child)),
      ArrowLeft: row[row.indexOf(node) - 1],
      ArrowRight: row[row.indexOf(node) + 1],
    };
    if (event.key in targets) event.preventDefault();
    buttons.get(targets[event.key])?.focus();
  }

  function rebuild() {
    zoomed = tree = flameTree(graph, { showsFramework: framework.checked, byLine: lines.checked });
    draw();
  }

  const kinds = new Set(graph.frames.map(([, kind]) => kind));
  const legend = graph.compares
    ? [["slower", "Takes longer"], ["other", "Unchanged"], ["faster", "Takes less time"]]
    : Object.entries(FRAME_KINDS).filter(([kind]) => kinds.has(kind));
  root.querySelector(".legend").append(...legend.map(([k, label]) => legendItem(label, `var(--${k})`)));
  framework.parentNode.hidden = !kinds.has("framework");
  lines.parentNode.hidden = !graph.frames.some(([, , , line]) => line);
  framework.onchange = lines.onchange = rebuild;
  // A line that is named with the library's line that it led to is found by the latter.
  search.oninput = () => find(framesNamed(graph, search.value.split(", in ").at(-1)), /:\d/.test(search.value));
  const subjects = new Set(graph.subjects);
  addView(root, {
    has: (subject) => subjects.has(subject),
    show(subject) {
      const numbers = [...graph.frames.keys()].filter((number) => graph.subjects[number] === subject);
      search.value = frameLabel(graph.frames[numbers[0]]);
      find(numbers, true);
      frames.querySelector(".match")?.focus({ preventScroll: true });
      tooltip.hide();
    },
  });
  reset.onclick = () => zoom(tree);
  rebuild();
}

for (const root of document.querySelectorAll(".flame")) drawFlame(root, data[root.parentNode.id]);
