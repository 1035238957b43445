// One device's plans, most recently used first. Guarded by its queue's lock.
#pragma once

#include <list>

#include "plan.h"

namespace shim {

class PlanCache {
 public:
  static constexpr size_t kUsualBytes = size_t{64} << 20;

  // Null without one. `is_known` then says whether the key has plans for other parameters.
  std::shared_ptr<Plan> find(const Signature&, bool& is_known);
  // Returns why it was not kept, if so.
  const char* keep(const Signature&, std::shared_ptr<Plan>);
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
    std::vector<int64_t> key;
    std::vector<Variant> variants{};

    size_t bytes() const;
  };

  void drop_last_variant(Entry&);
  void drop(std::list<Entry>::iterator);

  std::list<Entry> entries_;
  std::unordered_map<uint64_t, std::list<Entry>::iterator> index_;
  std::unordered_map<custom::cl_mem, int> table_users_;
  size_t bytes_ = 0, most_bytes_ = kUsualBytes;
};

}  // namespace shim
