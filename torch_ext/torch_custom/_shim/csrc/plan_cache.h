// One device's plans, most recently used first. Guarded by its queue's lock.
#pragma once

#include <list>

#include "plan.h"

namespace shim {

class PlanCache {
 public:
  static constexpr size_t kUsualBytes = size_t{64} << 20;

  // Null without one. `is_known` then says whether the call's key and sizes have plans for other parameters.
  std::shared_ptr<Plan> find(const Signature&, c10::ArrayRef<int64_t> sizes_read, bool& is_known);
  // Returns why it was not kept, if so.
  const char* keep(const Signature&, std::shared_ptr<Plan>);
  // Notes a miss that could be planned. If the op should now be traced, returns which of its sizes have changed so far.
  std::optional<std::vector<bool>> sizes_to_trace(const Signature&, bool reads_sizes, bool is_eager);
  void reset(size_t most_bytes);
  // Of the keys, the plans and their tables. A table that plans share counts once.
  size_t bytes() const { return bytes_; }

 private:
  struct Variant {
    std::shared_ptr<Plan> plan;
    size_t bytes;
  };
  struct Entry {
    uint64_t hash;
    bool is_dynamic;
    std::vector<int64_t> key, sizes;  // a dynamic entry has the sizes of its first call
    std::vector<Variant> variants{};
    std::vector<bool> has_changed{};
    int64_t misses = 0, credit = 0;  // for traces, earned by hits

    size_t bytes() const;
  };

  Entry* entry_of(const Signature&, bool is_dynamic);
  Entry& make_entry(const Signature&, bool is_dynamic);
  void drop_last_variant(Entry&);
  void drop(std::list<Entry>::iterator);

  std::list<Entry> entries_;
  std::unordered_map<uint64_t, std::list<Entry>::iterator> index_;
  std::unordered_map<custom::cl_mem, int> table_users_;
  size_t bytes_ = 0, most_bytes_ = kUsualBytes;
};

}  // namespace shim
