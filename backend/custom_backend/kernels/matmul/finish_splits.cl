// Adds up the splits of a split-K in their order, and applies a fused epilogue. Everything is contiguous.
#include "matmul/epilogue.cl"

KERNEL finish_splits(global STORAGE(OUT) *out, long out_offset, global const Value *partials, long splits, long rows,
                     long width, EPILOGUE_PARAMETERS) {
  const Epilogue epilogue = EPILOGUE_OF(0, 0);
  FOR_EACH_TASK(task, rows * width) {
    Value acc = 0;
    for (long split = 0; split < splits; split++) acc += partials[split * rows * width + task];
    store_element(&epilogue, out + out_offset + task, task / width, task % width, acc);
  }
}
