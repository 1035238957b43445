// The gate names an op as OpInfo does. Users know it from their code, a warning or a profile.

const NAMESPACES = /^(torch\.)?(tensor\.|nn\.functional\.|functional\.|f\.)?/;

// Ops whose aten name is not their name in Python, by stem.
const ATEN_NAMES = [
  [/^__setitem__$/, "index_put"],
  [/^(to_copy|copy)$/, "to"],
  [/^(local_scalar_dense|is_nonzero)$/, "item"],
  [/^unsafe_view$|^reshape_alias$/, "view"],
  [/^convolution(_overrideable)?$/, "conv1d conv2d conv3d"],
  [/^cross_entropy_loss$/, "cross_entropy"],
  [/^nll_loss(_nd|2d)$/, "nll_loss"],
  [/^embedding_(dense|sparse)$/, "embedding"],
  [/^log_sigmoid$/, "logsigmoid"],
  [/^scaled_dot_product_.*attention.*$/, "scaled_dot_product_attention"],
  [/^upsample_[a-z_]+\dd(_aa)?$/, "interpolate"],
  [/^(reflection|replication)_pad\dd$/, "pad"],
  [/^(.+)_with_indices$/, "$1"],
  [/^(?:native|foreach)_(.+)$/, "$1"],
];

// One spelling for `torch.linalg.svd` and `_linalg_svd`, or `index_put` and `_index_put_impl_`.
function stemOf(name) {
  const bare = name.toLowerCase().replace(NAMESPACES, "").replaceAll(".", "_");
  return /^__\w+__$/.test(bare) ? bare : bare.replace(/^_+|_+$/g, "").replace(/_impl$/, "");
}

// The name in `aten::add.Tensor` or `torch.ops.aten.add.Tensor`, without its overload.
const dispatcherName = (text) => text.match(/(?:\w::|^torch\.ops\.\w+\.|^aten\.)([\w*?]+)/)?.[1];

// `nn.BatchNorm2d` calls `batch_norm`, and `nn.CrossEntropyLoss` calls `cross_entropy`.
function functionsOfModule(name) {
  const bare = name.match(/^(?:torch\.)?(?:nn\.)?([A-Z]\w*[a-zU]\w*)$/)?.[1].toLowerCase().replace(/^lazy/, "");
  const spellings = bare ? [bare, bare.replace(/\dd$/, ""), bare.replace(/loss$/, "")] : [];
  const squashed = (stem) => stem.replaceAll("_", "");
  const found = spellings.map((spelling) => [...opsByStem.keys()].filter((stem) => squashed(stem) === spelling));
  return found.find((stems) => stems.length) ?? [];
}

const stemsByAlias = Map.groupBy(Object.entries(aliases), ([alias]) => stemOf(alias));

// The stems to try for a name, the closest first. A backward op belongs to its forward op.
function spellingsOf(name) {
  const stem = stemOf(dispatcherName(name) ?? name);
  const forward = stem.replace(/_(backward(_data)?|forward)/, "");
  const renamed = ATEN_NAMES.filter(([pattern]) => pattern.test(forward)).map((pair) => forward.replace(...pair).split(" "));
  const aliased = (stemsByAlias.get(forward) ?? []).map(([, op]) => stemOf(op));
  return [[stem], [forward], aliased, ...renamed, functionsOfModule(name)];
}

// `div.floor_rounding` answers to `div` too. The whole name comes last.
function stemsOfOp(op) {
  const parts = (dispatcherName(op) ?? op).replace(/^nn\.functional\./, "").split(".");
  return parts.map((_, last) => stemOf(parts.slice(0, last + 1).join(".")));
}

const opStems = new Map(distinct([...everyResult, ...timings].map((entry) => entry.op)).map((op) => [op, stemsOfOp(op)]));
const opsByStem = Map.groupBy([...opStems].flatMap(([op, stems]) => stems.map((stem) => ({ stem, op }))), (entry) => entry.stem);

const opsOfSuite = (suite) => new Set(everyResult.filter((result) => result.suite === suite).map((result) => result.op));
const opInfoOps = new Set([...opsOfSuite("opinfo"), ...opsOfSuite("large"), ...timings.map((timing) => timing.op)]);

// Each op that answers to a name, with the stem by which it does. Looser spellings are tried
// until one is OpInfo's: `convolution` is a name of the sizes suite, and also means `conv2d`.
function opsNamed(name) {
  const found = spellingsOf(name).map((stems) => stems.flatMap((stem) => opsByStem.get(stem) ?? []));
  const last = found.findIndex((matches) => matches.some((match) => opInfoOps.has(match.op)));
  return distinct((last < 0 ? found : found.slice(0, last + 1)).flat());
}

const [NAMED, FALLS_BACK_IN, CONTAINS] = [1, 2, 3];

// A function that says how closely a result matches one word, if it does.
function matcherOf(word) {
  if (word.startsWith("=")) return (result) => result.op === word.slice(1) && NAMED;
  const qualified = dispatcherName(word), plain = (qualified ?? word).toLowerCase().replace(NAMESPACES, "");
  if (/[*?]/.test(plain)) {
    const source = plain.replace(/[^\w*?]/g, "\\$&").replace(/\*+/g, ".*").replaceAll("?", ".");
    const pattern = new RegExp(`^${source}$`, "i");
    return (result) => [result.op, ...opStems.get(result.op)].some((name) => pattern.test(name)) && NAMED;
  }
  const method = word.replace(/^\w+\./, ""); // as in `x.clip`
  const matches = [word, method].map(opsNamed).find((found) => found.length) ?? [];
  const named = new Set(matches.map((match) => match.op)), stem = stemOf(plain);
  return (result) => {
    if (named.has(result.op)) return NAMED;
    if (result.host_ops.some((op) => stemOf(dispatcherName(op) ?? op) === stem)) return FALLS_BACK_IN;
    return !(qualified && named.size) && result.op.toLowerCase().includes(plain) && CONTAINS;
  };
}

// `y = torch.matmul(a, b.t())` asks for `torch.matmul`.
const withoutArguments = (text) => text.replace(/^\s*\w+ = /, "").replace(/(?<=\w)\(.*/, "");

// The results that match, those of the closest ops first. In a pasted warning only its op counts.
function search(results, text) {
  const isSentence = /::[\w.]+ [a-z]+ /.test(text);
  const terms = (isSentence && text.match(/\w+::[\w.]+/g)) || withoutArguments(text).split(/[\s,]+/);
  const matchers = terms.filter(Boolean).map(matcherOf);
  if (!matchers.length) return results;
  const closeness = new Map();
  for (const result of results) {
    const row = keyOf(result.area, result.op);
    const found = matchers.map((matches) => matches(result) || Infinity);
    closeness.set(row, Math.min(closeness.get(row) ?? Infinity, ...found));
  }
  const rows = Map.groupBy(results, (result) => closeness.get(keyOf(result.area, result.op)));
  return [NAMED, FALLS_BACK_IN, CONTAINS].flatMap((level) => rows.get(level) ?? []);
}
