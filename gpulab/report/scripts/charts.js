// Line charts, the roofline and the throughput chart.

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const linearAxis = (low, high, label, title) => ({
  label, title, share: (value) => (value - low) / (high - low), marks: (n) => ticks(low, high, n),
});

function logAxis(values, label, title) {
  const low = Math.floor(Math.log10(Math.min(...values) / 1.5));
  const high = Math.ceil(Math.log10(Math.max(...values) * 1.5));
  const powers = (n) => ticks(low, high, n).filter(Number.isInteger).map((power) => 10 ** power);
  return { label, title, low: 10 ** low, high: 10 ** high, marks: powers, share: (value) => (Math.log10(value) - low) / (high - low) };
}

// A card with axes. `content` gets functions from values to pixels, and gives what lies within.
function figure(title, height, xAxis, yAxis, content) {
  const svg = shape("svg", { role: "group", "aria-label": title });
  const card = element("figure", { className: "card chart" }, element("figcaption", {}, title), svg);
  const draw = () => {
    const width = svg.clientWidth;
    const [left, right, top] = [68, width - 24, 12];
    const bottom = height - (xAxis.title ? 38 : 20);
    const x = (value) => left + xAxis.share(value) * (right - left);
    const y = (value) => bottom - yAxis.share(value) * (bottom - top);
    const text = (words, attributes) => shape("text", { "text-anchor": "middle", ...attributes }, words);
    svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
    svg.replaceChildren(
      ...yAxis.marks(height / 32).flatMap((mark) => [
        shape("line", { class: "rule-line", x1: left, x2: right, y1: y(mark), y2: y(mark) }),
        text(yAxis.label(mark), { x: left - 6, y: y(mark) + 4, "text-anchor": "end" }),
      ]),
      ...xAxis.marks(width / 70).map((mark) => text(xAxis.label(mark), { x: x(mark), y: bottom + 15 })),
      text(xAxis.title ?? "", { x: (left + right) / 2, y: height - 4 }),
      text(yAxis.title ?? "", { transform: `translate(11 ${(top + bottom) / 2}) rotate(-90)` }),
      ...content(x, y, svg),
    );
  };
  return { card, draw };
}

const polyline = (points, x, y, attributes) =>
  shape("polyline", { points: points.map(([a, b]) => `${x(a)},${y(b)}`).join(" "), ...attributes });

function lineChart({ title, unit, x: xUnit, lines, limit, shaded = [] }) {
  const points = lines.flatMap((line) => line.points);
  const [xs, ys] = [0, 1].map((axis) => points.map((point) => point[axis]));
  const [first, top] = [Math.min(...xs), 1.05 * Math.max(limit ?? 0, ...ys) || 1];
  const last = Math.max(first + 1, ...xs);
  const label = format[unit] ?? ((v) => format.number(v) + (unit === "percent" ? "%" : ` ${unit}`));
  const xLabel = (value) => (xUnit === "time" ? (value ? format.time(value) : "0") : Number.isInteger(value) ? `${value}` : "");
  const colour = (index) => `var(--series-${index + 1})`;
  const yAxis = linearAxis(0, top, (value) => (value ? label(value) : "0"));

  const chart = figure(title, 150, linearAxis(first, last, xLabel), yAxis, (x, y, svg) => {
    tooltip.follow(svg, ({ clientX }) => {
      const distance = ([value]) => Math.abs(x(value) - clientX + svg.getBoundingClientRect().left);
      const nearest = (line) => line.points.reduce((a, b) => (distance(b) < distance(a) ? b : a));
      const values = lines.map((line) => `${line.name}: ${label(nearest(line)[1])}`);
      return [xLabel(nearest({ points })[0]), values.join(", ")];
    });
    const shade = (span) => {
      const [left, right] = span.map((value) => x(Math.min(Math.max(value, first), last)));
      return shape("rect", { class: "shade", x: left, width: right - left, y: y(top), height: y(0) - y(top) });
    };
    return [
      ...shaded.map(shade),
      ...(limit ? [polyline([[first, limit], [last, limit]], x, y, { class: "limit" })] : []),
      // The first point is doubled, so that a single one shows as a dot.
      ...lines.map(({ points }, i) => polyline([points[0], ...points], x, y, { class: "line", style: `stroke: ${colour(i)}` })),
    ];
  });
  const legend = lines.map((line, index) => legendItem(line.name, colour(index)));
  if (lines.length > 1) chart.card.append(element("ul", { className: "legend" }, ...legend));
  return chart;
}

// The points come largest first, so small ones lie on top. The keyboard visits the first ten.
function circles(points, x, y, describe) {
  return points.map((point, index) => {
    const r = 2.5 + 26 * Math.sqrt(point.share);
    const circle = shape("circle", { cx: x(point.x), cy: y(point.y), r, "aria-label": point.name });
    if (index < 10) circle.tabIndex = 0;
    const facts = `${format.share(point.share)} of kernel time; ${describe(point)}`;
    tooltip.attach(circle, () => [point.name, facts, point.launch]);
    return circle;
  });
}

function rooflineChart({ points, peaks, bandwidth }) {
  const prefixed = (value) => scaled(value, ["", "k", "M", "G", "T", "P"]);
  const ridges = peaks.map((peak) => peak / bandwidth);
  const xAxis = logAxis([...points.map((p) => p.x), ...ridges], format.number, "FLOP for each byte of DRAM traffic");
  const yAxis = logAxis([...points.map((p) => p.y), ...peaks], prefixed, "FLOP a second");
  const start = Math.max(xAxis.low, yAxis.low / bandwidth);
  const describe = ({ x, y }) => `${prefixed(y)}FLOP/s at ${format.number(x)} FLOP a byte`;
  return figure(`Roofline, with DRAM at ${format.bytes(bandwidth)}/s`, 340, xAxis, yAxis, (x, y) => [
    ...peaks.flatMap((peak, i) => [
      polyline([[start, start * bandwidth], [ridges[i], peak], [xAxis.high, peak]], x, y, { class: "roof" }),
      shape("text", { x: x(xAxis.high), y: y(peak) - 5, "text-anchor": "end" }, `${prefixed(peak)}FLOP/s`),
    ]),
    ...circles(points, x, y, describe),
  ]);
}

function throughputChart(points) {
  const percent = (value) => `${Math.round(value)}%`;
  const [xAxis, yAxis] = ["Memory", "Compute"].map((name) => linearAxis(0, 100, percent, `${name} throughput`));
  const describe = ({ x, y }) => `compute ${percent(y)}, memory ${percent(x)}`;
  // Below 60% of both, Nsight Compute itself suspects latency.
  return figure("Share of the GPU's peak", 340, xAxis, yAxis, (x, y) => [
    polyline([[0, 60], [60, 60], [60, 0]], x, y, { class: "limit" }),
    ...[["latency-bound", 30, 54], ["compute-bound", 30, 88], ["memory-bound", 81, 54]].map(([words, a, b]) =>
      shape("text", { x: x(a), y: y(b), "text-anchor": "middle" }, words),
    ),
    ...circles(points, x, y, describe),
  ]);
}

function addCharts(root, charts) {
  root?.append(...charts.map(({ card }) => card));
  for (const { card, draw } of charts) keepDrawn(card, draw);
}

for (const root of document.querySelectorAll("[data-charts]")) {
  addCharts(root, data.charts[root.dataset.charts].map(lineChart));
}
addCharts(document.getElementById("operator-roofline"), data.operator_roofline ? [rooflineChart(data.operator_roofline)] : []);
addCharts(document.getElementById("counters"), [
  ...(data.roofline ? [rooflineChart(data.roofline)] : []),
  ...(data.throughput.length ? [throughputChart(data.throughput)] : []),
]);
