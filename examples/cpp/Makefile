# On Debian: apt-get install g++ pkg-config libgrpc++-dev libprotobuf-dev protobuf-compiler-grpc
PROTO = ../../proto/sim_protocol/v1/simulator.proto

build/server: server.cc $(PROTO)
	mkdir -p build
	protoc -I../../proto --cpp_out=build --grpc_out=build --plugin=protoc-gen-grpc=$$(command -v grpc_cpp_plugin) $(PROTO)
	$(CXX) -std=c++17 $(CXXFLAGS) -Ibuild -o $@ server.cc build/sim_protocol/v1/*.cc $$(pkg-config --cflags --libs grpc++ protobuf)
