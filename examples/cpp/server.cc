// A simulator server in C++, written from simulator.proto alone. Replace `Cart` with your own.
//
//   make -C examples/cpp && examples/cpp/build/server 127.0.0.1:50051
//
// It steps a stream's instances one after another. For a slow simulator, give each its own thread.
#include <grpcpp/grpcpp.h>
#include <grpcpp/health_check_service_interface.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <condition_variable>
#include <cstring>
#include <iostream>
#include <map>
#include <mutex>
#include <random>
#include <stdexcept>
#include <thread>

#include "sim_protocol/v1/simulator.grpc.pb.h"

using namespace sim_protocol::v1;

constexpr unsigned kCapacity = 64;

// One row of results: the leaves of ResultForm() in order, with no padding, little-endian.
#pragma pack(push, 1)
struct Row {
  float observation[2];
  double reward;
  bool terminated, truncated;
};
#pragma pack(pop)

// Push a cart to the middle of its track.
class Cart {
 public:
  Row Reset(const sim_protocol::v1::Reset& request) {
    if (request.has_seed()) random_.seed(request.seed());
    position_ = std::uniform_real_distribution<float>(-1, 1)(random_);
    speed_ = 0;
    steps_ = 0;
    return {{position_, speed_}, 0, false, false};
  }

  Row Step(float force) {
    speed_ = std::clamp(speed_ + 0.05f * std::clamp(force, -1.f, 1.f), -0.5f, 0.5f);
    position_ = std::clamp(position_ + speed_, -2.f, 2.f);
    return {{position_, speed_}, -std::abs(position_), false, ++steps_ >= 50};
  }

  bool WasReset() const { return steps_ >= 0; }

 private:
  std::mt19937_64 random_{std::random_device{}()};
  float position_ = 0, speed_ = 0;
  int steps_ = -1;
};

std::string ResultForm() {
  Form form;
  form.set_kind(Form::TUPLE);
  Form* observation = form.add_items();
  observation->set_kind(Form::ARRAY);
  observation->set_dtype("<f4");
  observation->add_shape(2);
  for (auto kind : {Form::FLOAT, Form::BOOL, Form::BOOL, Form::DICT}) form.add_items()->set_kind(kind);
  return form.SerializeAsString();
}

void SetBox(Space* space, unsigned size, float low, float high) {
  Space::Box* box = space->mutable_box();
  box->set_dtype("<f4");
  box->add_shape(size);
  box->set_low(&low, sizeof low);
  box->set_high(&high, sizeof high);
}

class CartServer final : public Simulator::Service {
 public:
  explicit CartServer(std::string token) : token_(std::move(token)) {}

  grpc::Status Describe(grpc::ServerContext* context, const Setup*, Description* description) override {
    if (!IsAllowed(*context)) return kDenied;
    Fill(description);
    return grpc::Status::OK;
  }

  grpc::Status Run(grpc::ServerContext* context, grpc::ServerReaderWriter<Reply, Request>* stream) override {
    if (!IsAllowed(*context)) return kDenied;
    Session session;
    std::mutex writing;
    std::condition_variable ended;
    bool is_over = false;

    // On a thread of its own, so that it goes on during a slow step.
    std::thread heartbeats([&] {
      std::unique_lock<std::mutex> lock(writing);
      do {
        Reply reply;
        Fill(reply.mutable_heartbeat()->mutable_load());
        reply.mutable_heartbeat()->set_held(session.held);
        stream->Write(reply);
      } while (!ended.wait_for(lock, std::chrono::milliseconds(500), [&] { return is_over; }));
    });

    grpc::Status status;
    try {
      for (Request request; stream->Read(&request);) {
        Reply reply = Answer(request, session);
        std::lock_guard<std::mutex> lock(writing);
        stream->Write(reply);
      }
    } catch (const std::invalid_argument& error) {
      status = {grpc::INVALID_ARGUMENT, error.what()};
    }
    {
      std::lock_guard<std::mutex> lock(writing);
      is_over = true;
    }
    ended.notify_one();
    heartbeats.join();
    used_ -= session.held;
    return status;
  }

 private:
  struct Session {
    std::map<uint64_t, Cart> carts;
    std::atomic<unsigned> held{0};

    Cart& Find(uint64_t instance) {
      if (!carts.count(instance)) throw std::invalid_argument("no such instance on this stream");
      return carts[instance];
    }
  };

  Reply Answer(const Request& request, Session& session) {
    Reply reply;
    for (const auto* list : {&request.closes(), &request.kills()}) {
      for (uint64_t instance : *list) {
        if (!session.carts.erase(instance)) continue;
        --used_, --session.held;
        reply.add_closed(instance);
      }
    }
    for (const Open& open : request.opens()) {
      if (session.carts.count(open.instance())) throw std::invalid_argument("that instance is already open");
      if (++used_ > kCapacity) {
        --used_;
        Fail(reply, open.instance(), Failure::FULL, "all instances are in use");
        reply.add_closed(open.instance());
        continue;
      }
      session.carts[open.instance()], ++session.held;
      Opened* opened = reply.add_opened();
      opened->set_instance(open.instance());
      Fill(opened->mutable_description());
    }
    for (const Reset& reset : request.resets()) {
      StartResults(reply, true);
      Add(reply, reset.instance(), session.Find(reset.instance()).Reset(reset));
    }
    for (const Steps& steps : request.steps()) {
      // `takes_any_form` is unset, so each action is one float, and `steps.form()` need not be read.
      if (steps.rows().size() != steps.instances_size() * sizeof(float)) {
        throw std::invalid_argument("each action takes 4 bytes");
      }
      StartResults(reply, false);
      for (int i = 0; i < steps.instances_size(); ++i) {
        Cart& cart = session.Find(steps.instances(i));
        if (!cart.WasReset()) throw std::invalid_argument("a step came before the first reset");
        float force;
        std::memcpy(&force, steps.rows().data() + i * sizeof force, sizeof force);
        Add(reply, steps.instances(i), cart.Step(force));
      }
    }
    for (const Call& call : request.calls()) Fail(reply, call.instance(), Failure::RAISED, "it has no " + call.name());
    return reply;
  }

  static void StartResults(Reply& reply, bool is_reset) {
    static const std::string form = ResultForm();
    Results* results = reply.add_results();
    results->set_form(form);
    results->set_reset(is_reset);
    reply.add_rows();
  }

  static void Add(Reply& reply, uint64_t instance, const Row& row) {
    reply.mutable_results()->rbegin()->add_instances(instance);
    reply.mutable_rows()->rbegin()->append(reinterpret_cast<const char*>(&row), sizeof row);
  }

  static void Fail(Reply& reply, uint64_t instance, Failure::Cause cause, const std::string& message) {
    Failure* failure = reply.add_failures();
    failure->set_instance(instance);
    failure->set_cause(cause);
    failure->set_message(message);
  }

  void Fill(Description* description) const {
    description->set_protocol_version(1);
    description->set_name("cart");
    SetBox(description->mutable_spaces()->mutable_observation(), 2, -2, 2);
    SetBox(description->mutable_spaces()->mutable_action(), 1, -1, 1);
    Fill(description->mutable_load());
  }

  void Fill(Load* load) const {
    load->set_capacity(kCapacity);
    load->set_used(used_);
  }

  bool IsAllowed(const grpc::ServerContext& context) const {
    if (token_.empty()) return true;
    const std::string expected = "Bearer " + token_;
    auto shown = context.client_metadata().find("authorization");
    if (shown == context.client_metadata().end() || shown->second.size() != expected.size()) return false;
    char difference = 0;  // Every byte is compared, so that timing gives nothing away.
    for (size_t i = 0; i < expected.size(); ++i) difference |= expected[i] ^ shown->second.data()[i];
    return !difference;
  }

  const grpc::Status kDenied{grpc::UNAUTHENTICATED, "the token is missing or wrong"};
  const std::string token_;
  std::atomic<unsigned> used_{0};
};

int main(int argc, char** argv) {
  const std::string address = argc > 1 ? argv[1] : "127.0.0.1:50051";
  const char* token = std::getenv("REMOTE_SIM_TOKEN");
  if (!(token && *token) && address.rfind("127.0.0.1:", 0) != 0) {
    std::cerr << "off loopback, set REMOTE_SIM_TOKEN\n";
    return 1;
  }
  CartServer service(token ? token : "");
  int port = 0;
  grpc::EnableDefaultHealthCheckService(true);
  grpc::ServerBuilder builder;
  builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 10000);  // Frees a vanished client's instances.
  builder.RegisterService(&service);
  auto server = builder.BuildAndStart();
  if (!server) return 1;
  std::cout << "listening on " << address.substr(0, address.rfind(':') + 1) << port << std::endl;
  server->Wait();
}
