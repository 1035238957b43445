// See Note [Packed weights].
#include "packed_weights.h"

#include <algorithm>

namespace custom {

// A copy is made at this read. One that is dropped before kWorthwhileReads was a waste, so its source then has to wait for as many.
constexpr int64_t kFirstReadOfCopy = 3, kWorthwhileReads = 16;
// These bound what slices of one large buffer can pile up.
constexpr size_t kMaxEntriesOfSource = 4096, kMaxBytesPerSourceByte = 4;

PackedWeights::Read PackedWeights::read(const Key& key) {
  std::lock_guard lock(mutex_);
  is_empty_ = false;
  auto& entries = sources_[key.sources[0]].entries;
  if (entries.size() >= kMaxEntriesOfSource) std::erase_if(entries, [](const auto& item) { return !item.second->copy; });
  auto& entry = entries[key.text];
  if (!entry) entry = std::make_shared<Entry>();
  const int64_t reads = ++entry->reads;
  if (entry->copy) return {entry->copy};
  bool is_due = true;
  for (const cl_mem buffer : key.sources) {
    Source& source = sources_[buffer];
    source.entries.try_emplace(key.text).first->second = entry;
    is_due = is_due && !source.is_shared && reads >= (source.changes_often ? kWorthwhileReads : kFirstReadOfCopy) &&
             has_room(buffer, source);
  }
  return {nullptr, is_due};
}

bool PackedWeights::has_room(cl_mem buffer, const Source& source) {
  size_t held = 0, bytes = 0;
  for (const auto& [text, entry] : source.entries) held += entry->bytes;
  cl.GetMemObjectInfo(buffer, kBufferSize, sizeof bytes, &bytes, nullptr);
  return held <= kMaxBytesPerSourceByte * bytes;
}

void PackedWeights::keep(const Key& key, PackedCopy copy, size_t bytes) {
  std::lock_guard lock(mutex_);
  auto& entries = sources_[key.sources[0]].entries;
  const auto found = entries.find(key.text);
  if (found == entries.end() || !found->second->reads) return;  // a source was written or shared meanwhile
  found->second->copy.swap(copy);
  found->second->bytes = bytes;
}

void PackedWeights::drop(Source& source, Dropped& dropped) {
  for (const auto& [text, entry] : source.entries) {
    if (entry->copy) dropped.push_back(std::move(entry->copy));
    *entry = {};  // its other sources still list it
  }
  source.entries.clear();
}

PackedWeights::Dropped PackedWeights::note_write(cl_mem buffer) {
  Dropped dropped;
  std::lock_guard lock(mutex_);
  if (const auto found = sources_.find(buffer); found != sources_.end()) {
    Source& source = found->second;
    source.changes_often |= std::ranges::any_of(
        source.entries, [](const auto& item) { return item.second->copy && item.second->reads < kWorthwhileReads; });
    drop(source, dropped);
  }
  return dropped;
}

PackedWeights::Dropped PackedWeights::note_sharing(cl_mem buffer) {
  Dropped dropped;
  std::lock_guard lock(mutex_);
  is_empty_ = false;
  sources_[buffer].is_shared = true;
  drop(sources_[buffer], dropped);
  return dropped;
}

PackedWeights::Dropped PackedWeights::note_release(cl_mem buffer) {
  Dropped dropped;
  std::lock_guard lock(mutex_);
  if (auto released = sources_.extract(buffer)) drop(released.mapped(), dropped);
  is_empty_ = sources_.empty();
  return dropped;
}

PackedWeights::Dropped PackedWeights::drop_all() {
  Dropped dropped;
  std::lock_guard lock(mutex_);
  for (auto& [buffer, source] : sources_) drop(source, dropped);
  return dropped;
}

}  // namespace custom
