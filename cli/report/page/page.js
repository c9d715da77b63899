// The page's sections: verdict, failures, speed, tolerances, error curves and coverage.

const data = JSON.parse(document.getElementById("data").textContent);
const kernels = data.kernels.map((kernel, index) => ({...kernel, index}));
const distinct = (items) => [...new Set(items)];
const soft = (...text) => html("p", {class: "soft"}, text);
const code = (text) => html("code", {}, text);

// With its device, where the same kernel ran on several.
function nameOf(kernel) {
  const twins = kernels.filter(({name}) => name === kernel.name).length > 1;
  return twins ? `${kernel.name} on ${kernel.place}` : kernel.name;
}

const labelOf = (kernel) => [dot(colourOf(kernel)), nameOf(kernel)];

// Rows are [label, value, class]; those without a value are left out.
function facts(rows) {
  return html("dl", {}, rows.filter(([, value]) => value && value.length !== 0).map(
    ([label, value, kind]) => [html("dt", {class: kind ?? ""}, label), html("dd", {}, value)]));
}

function copyButton(label, text) {
  const click = async ({currentTarget: button}) => {
    await navigator.clipboard.writeText(text);
    button.textContent = "copied";
    setTimeout(() => (button.textContent = label), 1200);
  };
  return html("button", {title: `Copy ${text}`, click}, label);
}

const command = (text) =>
  html("div", {class: "command"}, html("pre", {}, text), copyButton("copy", text));

// A section whose body is drawn anew from the picked value of each list in `choices`.
function section(title, lead, choices, draw) {
  const picked = Object.fromEntries(Object.entries(choices).map(([key, all]) => [key, all[0]]));
  const body = html("div");
  const redraw = () => body.replaceChildren(html("div", {}, draw(picked)));
  const controls = Object.entries(choices).map(([key, all]) => {
    const buttons = all.map((value, i) => html("button", {"aria-pressed": i === 0, click: () => {
      picked[key] = value;
      buttons.forEach((button, j) => button.setAttribute("aria-pressed", i === j));
      redraw();
    }}, value.label ?? value));
    return html("div", {class: "choice"}, html("span", {class: "soft"}, `${key}\u00a0`), buttons);
  });
  redraw();
  return html("section", {id: title.split(" ")[0].toLowerCase()}, html("h2", {}, title), soft(lead),
              html("div", {class: "controls"}, controls), body);
}

function verdictCard(kernel) {
  const faults = kernel.failures.map(({summary, atEdge}, i) =>
    [`fault ${i + 1}`, summary + (atEdge ? " (an edge case)" : ""), "alarm"]);
  return html("div", {class: "card", "data-verdict": kernel.verdict},
    html("div", {class: "split"}, html("span", {class: "name"}, dot(colourOf(kernel)), kernel.name),
         html("span", {class: "verdict"}, kernel.verdict)),
    tallyBar(kernel.counts), kernel.tally,
    facts([...faults, ["device", kernel.place], ["profile", kernel.profile],
           ["undeclared", kernel.learned.join(", ")],
           ["versions", Object.entries(kernel.versions).map((pair) => pair.join(" ")).join(", ")],
           [kernel.verdict === "FAILED" ? "incomplete" : "because", kernel.gap, "alarm"]]));
}

function remarkCard(kernel) {
  const rows = [...kernel.alarms.map((alarm) => [...alarm, "alarm"]), ...kernel.remarks];
  return rows.length > 0 &&
    html("div", {class: "card"}, html("span", {class: "name"}, labelOf(kernel)),
         facts(rows.map(([kind, text, tone]) => [kind, code(text), tone])));
}

function failureCard(kernel, failure, number) {
  const {findings, runs, failedRuns} = failure;
  const heats = findings.filter(({heat}) => heat);
  const where = [findings[0].where, ...failure.passing.map((change) => `${change} passes`)];
  return html("div", {class: "card failure", "data-verdict": "FAILED"},
    html("div", {class: "split"}, html("span", {class: "name"}, labelOf(kernel)),
      html("span", {class: "soft"}, `${failure.property}: ${findings[0].symptom.replaceAll("_", " ")}`,
           failure.cases > 1 && `, in ${failure.cases} cases`)),
    facts([[`fault ${number}`, failure.summary, "alarm"],
           ["trigger", failure.trigger && code(failure.trigger)],
           [runs > 1 ? "smallest case" : "case", code(failure.case)],
           ["shrunk from", failure.original !== failure.case && code(failure.original)],
           ...failure.after.map((line) => ["after", code(line)]),
           ...findings.map(({tensor, symptom, message}) => [tensor || symptom, code(message), "alarm"]),
           ["where", where.filter(Boolean).join("; ")],
           ["flaky", failedRuns < runs && `failed in ${failedRuns} of ${runs} runs`],
           ...failure.hints.map((hint) => ["hint", hint])]),
    heats.length > 0 && html("div", {class: "heats"},
      heats.map(({tensor, heat}) => heatMap(tensor, heat)), heatLegend()),
    command(failure.reproduce));
}

function failures() {
  const cards = kernels.flatMap((k) => k.failures.map((x, i) => failureCard(k, x, i + 1)));
  return cards.length > 0 &&
    html("section", {id: "failures"}, html("h2", {}, "Failures"), html("div", {class: "stack"}, cards));
}

// 16-bit types first: they are what most kernels are for.
const byUse = (dtypes) =>
  distinct(dtypes).sort((a, b) => (a === "fp32") - (b === "fp32") || a.localeCompare(b));
const tensorOrder = distinct(kernels.flatMap(({tensors}) => tensors));

function toleranceRow(kernel, row, first) {
  const [dtype, tensor, cases, abs, rel, rms, ulps, share, measured, atol, rtol] = row;
  const meter = html("span", {class: "bar meter"},
    html("i", {style: `width:${Math.min(1, share) * 100}%;background:${colourOf(kernel)}`}));
  const pasted = `atol=${atol}, rtol=${rtol}`;
  return html("tr", {class: first ? "first" : ""},
    [first && dtype, first && html("b", {}, tensor), labelOf(kernel), cases, abs, rel, rms, ulps,
     [meter, share], measured, isNaN(atol) ? `none: ${atol}` : copyButton(pasted, pasted)]
      .map((cell) => html("td", {}, cell)));
}

function tolerances() {
  const tables = kernels.flatMap((kernel) => kernel.tables.map((table) => ({kernel, ...table})))
    .sort((a, b) => a.rank - b.rank);
  const draw = ({inputs, dtype}) => {
    const shown = tables.filter(({name}) => name === inputs);
    const rows = tensorOrder.flatMap((tensor) => shown
      .flatMap(({kernel, rows}) =>
        rows.filter((row) => row[0] === dtype && row[1] === tensor).map((row) => [kernel, row]))
      .map(([kernel, row], i) => toleranceRow(kernel, row, i === 0)));
    if (rows.length === 0) return soft(`No ${dtype} case with these inputs passed.`);
    const columns = ["dtype", "tensor", "kernel", "cases", "max abs", "max rel", "RMS", "ulps",
                     "share of bound", "measured atol", "recommended"];
    return html("div", {class: "card"},
      html("div", {class: "scroll"}, html("table", {},
        html("thead", {}, html("tr", {}, columns.map((name) => html("th", {}, name)))),
        html("tbody", {}, rows))),
      facts([["inputs", shown[0].description],
             ["sizes", shown.map(({kernel, sizes}) =>
               sizes[dtype] && html("div", {}, dot(colourOf(kernel)), code(sizes[dtype])))]]),
      command(data.call));
  };
  const dtypesOf = (some) => byUse(some.flatMap(({rows}) => rows.map(([dtype]) => dtype)));
  const leading = tables.filter(({name}) => name === tables[0].name);
  return tables.length > 0 && section("Tolerances", data.meaning, {
    dtype: distinct([...dtypesOf(leading), ...dtypesOf(tables)]),
    inputs: distinct(tables.map(({name}) => name))}, draw);
}

function curves() {
  const all = kernels.flatMap((kernel) => kernel.curves.map((curve) => ({kernel, ...curve})));
  const draw = ({dtype, tensor}) => {
    const shown = all.filter((curve) => curve.dtype === dtype && curve.tensor === tensor);
    if (shown.length === 0) return soft(`No ${dtype} case has an error of ${tensor} to plot.`);
    const logs = shown.flatMap(({points}) => points.flatMap((p) => p.slice(1, 4).map(Math.log10)));
    const low = Math.floor(Math.min(...logs));
    const decades = [low, Math.max(Math.ceil(Math.max(...logs)), low + 1)];
    const plots = [...new Map(shown.flatMap(({kernel}) => kernel.dimensions))].map(([name, axis]) => {
      const series = shown.filter(({dimension}) => dimension === name);
      return series.length > 0 && html("div", {class: "card"},
        html("h3", {}, `${tensor} against ${axis === "t" ? "length" : "head dim"} `, code(name)),
        errorPlot(series, name, decades));
    });
    return [html("div", {class: "legend"},
              distinct(shown.map(({kernel}) => kernel)).map((k) => html("span", {}, labelOf(k))),
              html("span", {class: "soft"}, "━ mean error\u2003┬ worst case\u2003╌ mean bound\u2003✕ a case failed")),
            html("div", {class: "plots"}, plots)];
  };
  return all.length > 0 && section("Error beside the bound",
    "RMS error as a share of the reference's RMS, on inputs of order one at the default scale. " +
    "The bound limits single elements, so a right kernel's RMS stays well below it.", {
      dtype: byUse(all.map(({dtype}) => dtype)),
      tensor: tensorOrder.filter((name) => all.some(({tensor}) => tensor === name))}, draw);
}

// A row is [feature, order, value, counts]. A value that only other kernels ran is struck out.
function coverage() {
  const all = kernels.flatMap((kernel) => kernel.coverage).sort((a, b) => a[1] - b[1]);
  const draw = ({kernel: {kernel}}) => {
    const features = distinct([...kernel.dimensions.map(([name]) => name),
                               ...kernel.coverage.map(([feature]) => feature)]);
    const chip = (feature, value) => {
      const counts = kernel.coverage.find((row) => row[0] === feature && row[2] === value)?.[3];
      return html("div", {class: counts ? "chip" : "chip never"}, value, tallyBar(counts ?? []),
                  counts && html("span", {class: "soft"}, counts.reduce((a, b) => a + b)));
    };
    const reasons = (counts) => Object.entries(counts).sort((a, b) => b[1] - a[1]).slice(0, 12)
      .map(([reason, count]) => `${count} × ${reason}`).join("\n");
    return [
      html("div", {class: "legend"}, OUTCOMES.map(([name, colour]) => html("span", {}, dot(colour), name))),
      html("div", {class: "card"},
        features.map((feature) => html("div", {class: "feature"}, html("span", {class: "name"}, feature),
          html("div", {class: "chips"},
            distinct(all.filter((row) => row[0] === feature).map((row) => row[2]))
              .map((value) => chip(feature, value))))),
        facts([["covered", kernel.covered.join("\n")], ["pairs left out", kernel.missingPairs.join("\n")],
               ["domain", kernel.domain && code(kernel.domain)], ["refused", reasons(kernel.refusals)],
               ["no backward", reasons(kernel.backwardRefusals)],
               ["never varied", kernel.neverVaried.join(" ")], ["not covered", kernel.notes.join("\n")]]))];
  };
  return all.length > 0 && section("Coverage",
    "How many cases had each size and option, and what became of them. A weak case is one that a " +
    "guess would have passed too.",
    {kernel: kernels.map((kernel) => ({label: nameOf(kernel), kernel}))}, draw);
}

document.body.append(html("main", {},
  html("div", {class: "brand"}, "attncheck"),
  html("h1", {"data-verdict": data.verdict}, html("span", {class: "verdict"}, data.verdict), data.headline),
  html("div", {class: "cards"}, [...kernels]
    .sort((a, b) => (a.verdict === "PASS") - (b.verdict === "PASS")).map(verdictCard)),
  html("div", {class: "stack"}, kernels.map(remarkCard),
       data.remarks.length > 0 && html("div", {class: "card"}, facts(data.remarks))),
  failures(), speed(), tolerances(), curves(), coverage(),
  html("h2", {}, "Made by"), data.commands.map(command)));
