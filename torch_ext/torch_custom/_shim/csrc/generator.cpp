// A counter-based generator's state: a seed and an offset.
#include <ATen/EmptyTensor.h>
#include <torch/library.h>

#include <cstring>

#include "shim.h"

namespace shim {
namespace {

class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::DeviceIndex index)
      : GeneratorImpl({kCustom, index}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override {
    refuse_capture();
    state_ = {seed, 0};
  }

  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& state) override {
    refuse_capture();
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(State), "The state of a custom generator has ", sizeof(State),
                " bytes, not ", state.numel(), ".");
    std::memcpy(&state_, state.data(), sizeof(State));
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto state = at::detail::empty_cpu({static_cast<int64_t>(sizeof(State))}, c10::kByte);
    std::memcpy(state.mutable_data_ptr(), &state_, sizeof(State));
    return state.getIntrusivePtr();
  }

 private:
  // A replay would draw new numbers where the program meant to get earlier ones again.
  void refuse_capture() const {
    TORCH_CHECK(!is_capturing(device().index()), "A generator's state cannot be set while a graph is being captured.");
  }

  Generator* clone_impl() const override {
    auto* twin = new Generator(device().index());
    twin->state_ = state_;
    return twin;
  }

  struct State {
    uint64_t seed = c10::default_rng_seed_val, offset = 0;
  } state_;
};

// One for every possible device, so that seeding need not start OpenCL.
std::vector<at::Generator>& default_generators() {
  static auto& generators = *[] {
    auto* all = new std::vector<at::Generator>();
    const uint64_t seed = c10::detail::getNonDeterministicRandom();
    for (c10::DeviceIndex index = 0; index < kMaxDevices; index++) {
      all->push_back(at::make_generator<Generator>(index));
      all->back().set_current_seed(seed);
    }
    return all;
  }();
  return generators;
}

TORCH_LIBRARY_FRAGMENT(_torch_custom, library) {
  library.def("default_generator(int index) -> Generator?",
              [](int64_t index) { return default_generator(static_cast<c10::DeviceIndex>(index)); });
}

}  // namespace

const at::Generator& default_generator(c10::DeviceIndex index) { return default_generators()[checked_device(index)]; }
at::Generator new_generator(c10::DeviceIndex index) { return at::make_generator<Generator>(checked_device(index)); }

SHIM_EXPORT void custom_seed_all(uint64_t seed) {
  for (auto& generator : default_generators()) {
    std::lock_guard lock(generator.mutex());
    generator.set_current_seed(seed);
  }
}

}  // namespace shim
