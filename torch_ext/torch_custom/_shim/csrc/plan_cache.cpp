#include "plan_cache.h"

namespace shim {
namespace {

constexpr size_t kMostVariants = 32;
constexpr size_t kNodeBytes = 96;  // about what the list and the index add to an entry

// A trace costs about as much as this many misses. Each key starts with credit for a few, so an op whose dynamic plans
// are never used again soon stops paying for them.
constexpr int64_t kTraceCost = 16, kMaxCredit = 6 * kTraceCost, kHitCredit = 8;

}  // namespace

size_t PlanCache::Entry::bytes() const { return sizeof *this + kNodeBytes + bytes_of(key) + bytes_of(sizes); }

PlanCache::Entry* PlanCache::entry_of(const Signature& call, bool is_dynamic) {
  const auto found = index_.find(is_dynamic ? call.hash_without_sizes() : call.hash());
  if (found == index_.end()) return nullptr;
  Entry& entry = *found->second;
  if (entry.is_dynamic != is_dynamic || c10::IntArrayRef(entry.key) != c10::IntArrayRef(call.key)) return nullptr;
  if (!is_dynamic && c10::IntArrayRef(entry.sizes) != c10::IntArrayRef(call.sizes)) return nullptr;
  entries_.splice(entries_.begin(), entries_, found->second);
  return &entry;
}

PlanCache::Entry& PlanCache::make_entry(const Signature& call, bool is_dynamic) {
  if (Entry* entry = entry_of(call, is_dynamic)) return *entry;
  const uint64_t hash = is_dynamic ? call.hash_without_sizes() : call.hash();
  if (const auto collision = index_.find(hash); collision != index_.end()) drop(collision->second);
  entries_.push_front({hash, is_dynamic, {call.key.begin(), call.key.end()}, {call.sizes.begin(), call.sizes.end()}});
  index_[hash] = entries_.begin();
  bytes_ += entries_.front().bytes();
  entries_.front().credit = kMaxCredit;
  return entries_.front();
}

std::shared_ptr<Plan> PlanCache::find(const Signature& call, c10::ArrayRef<int64_t> sizes_read, bool& is_known) {
  for (const bool is_dynamic : {false, true}) {
    Entry* const entry = entry_of(call, is_dynamic);
    if (!is_dynamic) is_known = entry;
    if (!entry) continue;
    auto& variants = entry->variants;
    const auto fit = std::ranges::find_if(variants, [&](auto& variant) { return variant.plan->admits(call, sizes_read); });
    if (fit == variants.end()) continue;
    std::rotate(variants.begin(), fit, fit + 1);
    entry->credit = std::min(entry->credit + kHitCredit, kMaxCredit);
    return variants.front().plan;
  }
  return nullptr;
}

std::optional<std::vector<bool>> PlanCache::sizes_to_trace(const Signature& call, bool reads_sizes, bool is_eager) {
  Entry& entry = make_entry(call, true);
  entry.has_changed.resize(call.sizes.size());
  bool has_new_size = false;
  for (size_t n = 0; n < call.sizes.size(); n++) {
    if (call.sizes[n] != entry.sizes[n]) entry.has_changed[n] = has_new_size = true;
  }
  entry.credit += ++entry.misses % 4 == 0;  // so that no op is given up for ever
  // Programs of fixed shapes often call an op at two.
  const bool is_due = reads_sizes ? entry.misses > 1 : has_new_size && (entry.misses > 2 || is_eager);
  const bool traces = is_due && (is_eager || entry.credit >= kTraceCost) && entry.variants.size() < kMostVariants;
  if (traces) entry.credit -= kTraceCost;
  auto has_changed = traces ? std::optional(entry.has_changed) : std::nullopt;
  while (bytes_ > most_bytes_) drop(std::prev(entries_.end()));
  return has_changed;
}

const char* PlanCache::keep(const Signature& call, std::shared_ptr<Plan> plan) {
  const size_t plan_bytes = plan->bytes();
  size_t table_bytes = 0;
  for (const auto& [buffer, table] : plan->list.tables) table_bytes += bytes_of(table);
  if (plan_bytes + table_bytes > most_bytes_ / 2) return "its plan would crowd out the others";

  Entry& entry = make_entry(call, !plan->sizes.instructions.empty());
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
