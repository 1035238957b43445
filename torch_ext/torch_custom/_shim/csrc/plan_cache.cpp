#include "plan_cache.h"

namespace shim {
namespace {

constexpr size_t kMostVariants = 32;
constexpr size_t kNodeBytes = 96;  // about what the list and the index add to an entry

}  // namespace

size_t PlanCache::Entry::bytes() const { return sizeof *this + kNodeBytes + bytes_of(key); }

std::shared_ptr<Plan> PlanCache::find(const Signature& call, bool& is_known) {
  const auto found = index_.find(call.hash());
  is_known = found != index_.end() && c10::IntArrayRef(found->second->key) == c10::IntArrayRef(call.key);
  if (!is_known) return nullptr;
  entries_.splice(entries_.begin(), entries_, found->second);
  auto& variants = found->second->variants;
  const auto fit = std::find_if(variants.begin(), variants.end(), [&](auto& variant) { return variant.plan->admits(call); });
  if (fit == variants.end()) return nullptr;
  std::rotate(variants.begin(), fit, fit + 1);
  return variants.front().plan;
}

const char* PlanCache::keep(const Signature& call, std::shared_ptr<Plan> plan) {
  const size_t plan_bytes = plan->bytes();
  size_t table_bytes = 0;
  for (const auto& [buffer, table] : plan->list.tables) table_bytes += bytes_of(table);
  if (plan_bytes + table_bytes > most_bytes_ / 2) return "its plan would crowd out the others";

  bool is_known;
  if (find(call, is_known)) return nullptr;  // another thread was quicker
  if (!is_known) {
    if (const auto collision = index_.find(call.hash()); collision != index_.end()) drop(collision->second);
    entries_.push_front({call.hash(), {call.key.begin(), call.key.end()}});
    index_[call.hash()] = entries_.begin();
    bytes_ += entries_.front().bytes();
  }
  Entry& entry = entries_.front();
  if (entry.variants.size() == kMostVariants) drop_last_variant(entry);
  bytes_ += plan_bytes;
  for (const auto& [buffer, table] : plan->list.tables) {
    if (!table_users_[buffer]++) bytes_ += bytes_of(table);
  }
  entry.variants.insert(entry.variants.begin(), {std::move(plan), plan_bytes});
  while (bytes_ > most_bytes_) drop(std::prev(entries_.end()));
  return nullptr;
}

void PlanCache::reset(size_t most_bytes) {
  while (!entries_.empty()) drop(entries_.begin());
  most_bytes_ = most_bytes;
}

void PlanCache::drop_last_variant(Entry& entry) {
  const Variant& variant = entry.variants.back();
  bytes_ -= variant.bytes;
  for (const auto& [buffer, table] : variant.plan->list.tables) {
    if (--table_users_[buffer]) continue;
    table_users_.erase(buffer);
    bytes_ -= bytes_of(table);
  }
  entry.variants.pop_back();
}

void PlanCache::drop(std::list<Entry>::iterator entry) {
  while (!entry->variants.empty()) drop_last_variant(*entry);
  bytes_ -= entry->bytes();
  index_.erase(entry->hash);
  entries_.erase(entry);
}

}  // namespace shim
