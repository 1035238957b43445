// Bags of embedding rows. Bag b holds the ids from bounds[b] up to bounds[b + 1].
// The ids and bounds have been checked, and are contiguous.
#include "core/arithmetic.cl"
#include "core/status.cl"
#include "core/vector_loads.cl"
#include "core/walk.cl"

typedef STORAGE(INDEX) Index;

typedef STORAGE(T) Element;
#define LANES (CPU_SCHEDULE ? MOST_LANES : 1)
#define IDS_AHEAD 16
#define SUM 0
#define MEAN 1
#define MAX 2
// For a CSR matrix's product: these weigh each row, let the first NaN win, and record a position instead of an id.
#define AMAX 3
#define AMIN 4
// Only explicit vectors stay in registers from one id to the next.
#define SUMS_VECTORS (NATIVE_CPU && T_BYTES <= 4 && MODE < MAX && STEP_CLASS(1) == 1)

#define BAG_PARAMETERS                                                                                    \
  global Element *out, global Index *max_indices, global Index *sizes, global const Element *weight,      \
      long row_stride, global const Index *ids, long id_count, global const long *bounds,                 \
      global const Element *per_sample_weights, long padding, long width
#define BAG_ARGUMENTS out, max_indices, sizes, weight, row_stride, ids, id_count, bounds, per_sample_weights, padding, width

#if SUMS_VECTORS
DEFINE_PARTIAL_LOAD(float16, load_part, T)
#endif

// `lanes` columns of one bag, from the run's element `done`. They fill so many `vectors`, if that constant is not 0.
INLINE void reduce_columns(const Walk *walk, const Run *run, long done, const int lanes, const int vectors, bool failed,
                           BAG_PARAMETERS) {
  const long bag = AT(*walk, *run, 2, done), end = failed ? 0 : bounds[bag + 1];
  Value acc[LANES];
  Index max_index[LANES];
  if (!(SUMS_VECTORS && vectors)) LANE_LOOP for (int lane = 0; lane < lanes; lane++) acc[lane] = 0, max_index[lane] = MODE > MAX ? id_count : 0;
  long size = 0;
#if SUMS_VECTORS
  float16 sums[LANES / 16] = {0};
#endif
  for (long n = failed ? 0 : bounds[bag]; n < end; n++) {
    global const Element *columns = weight + AT(*walk, *run, 1, done);
    if (NATIVE_CPU && PREFETCHES_ROWS && !STEP_CLASS(2) && n + IDS_AHEAD < id_count) {
      prefetch_row(columns + ids[n + IDS_AHEAD] * row_stride, lanes * sizeof(Element));
    }
    const long id = ids[n];
    if (HAS_PADDING && id == padding) continue;
#if SUMS_VECTORS
    if (vectors) {
      UNROLL for (int v = 0; v < vectors; v++) {
        const float16 values = load_part(columns + id * row_stride + 16 * v, v < vectors - 1 ? 16 : lanes - 16 * v);
        sums[v] = HAS_PER_SAMPLE_WEIGHTS ? fma(values, (float16)DECODE(T, per_sample_weights[n]), sums[v]) : sums[v] + values;
      }
      size++;
      continue;
    }
#endif
    LANE_LOOP for (int lane = 0; lane < lanes; lane++) {
      const Value value = DECODE(T, columns[id * row_stride + lane * STEP(*walk, 1)]);
#if MODE == MAX
      const bool wins = size == 0 || value > acc[lane];
      acc[lane] = wins ? value : acc[lane];
      max_index[lane] = wins ? id : max_index[lane];
#elif MODE > MAX
      const Value term = value * DECODE(T, per_sample_weights[n]), held = acc[lane];
      const bool wins = (size == 0) | (MODE == AMAX ? term > held : term < held) | ((term != term) & (held == held));
      acc[lane] = wins ? term : held;
      max_index[lane] = wins ? n : max_index[lane];
#elif HAS_PER_SAMPLE_WEIGHTS
      acc[lane] = add_scaled(acc[lane], value, DECODE(T, per_sample_weights[n]));
#else
      acc[lane] += value;
#endif
    }
    size++;
  }
#if SUMS_VECTORS
  UNROLL for (int v = 0; v < vectors; v++) vstore16(sums[v], v, acc);
#endif
  LANE_LOOP for (int lane = 0; lane < (vectors ? 16 * vectors : lanes); lane++) {
    if (lane >= lanes) continue;
    const long at = AT(*walk, *run, 0, done + lane);
#if TIES_AWAY
    if (acc[lane] == acc[lane]) acc[lane] = as_float((as_uint(acc[lane]) + 0x8000) & 0xffff0000);
#endif
    if (MODE == MEAN && size) acc[lane] = mean_of(acc[lane], size);
    out[at] = ENCODE(T, acc[lane]);
    if (MODE >= MAX) max_indices[at] = max_index[lane];
  }
  if (AT(*walk, *run, 0, done) == bag * width) sizes[bag] = size;
}

// Operands: out (and max_indices, laid out alike), the weight's column, the bag's number.
KERNEL reduce_bags(Walk walk, BAG_PARAMETERS, long first_id, long first_weight, global const Status *status) {
  ids += first_id, per_sample_weights += first_weight;
  const bool failed = status->raised;
  FOR_EACH_RUN(walk, run) {
    // Runs cross bags only where the rows are one element wide.
    const long max_lanes = STEP(walk, 2) ? 1 : LANES;
    long done = 0;
#define TAKE_WHOLE(lanes)                                         \
  for (; lanes <= min(run.length - done, max_lanes); done += lanes) \
    reduce_columns(&walk, &run, done, lanes, lanes / 16, failed, BAG_ARGUMENTS);
#if NATIVE_CPU
#if LANES == 128
    TAKE_WHOLE(128)
#endif
    TAKE_WHOLE(64)
#if SUMS_VECTORS && HAS_PARTIAL_VECTOR
#define TAKE_REST(vectors)                                                                     \
  if (max_lanes > 1 && run.length - done > 16 * (vectors - 1)) {                               \
    reduce_columns(&walk, &run, done, run.length - done, vectors, failed, BAG_ARGUMENTS);      \
    continue;                                                                                  \
  }
    TAKE_REST(4) TAKE_REST(3) TAKE_REST(2) TAKE_REST(1)
#else
    TAKE_WHOLE(48) TAKE_WHOLE(32) TAKE_WHOLE(16)
#endif
#endif
    for (; done < run.length; done += max_lanes) {
      reduce_columns(&walk, &run, done, max_lanes == 1 ? 1 : min(run.length - done, max_lanes), 0, failed, BAG_ARGUMENTS);
    }
  }
}
