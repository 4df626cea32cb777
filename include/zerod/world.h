// The ranks of a training, and the collectives between them.

#ifndef ZEROD_WORLD_H_
#define ZEROD_WORLD_H_

#include <ATen/core/Tensor.h>

#include <memory>
#include <string_view>
#include <vector>

namespace zerod {

class Communicator;

// The ranks that train together. Copies share one connection, which one thread uses at a time.
//
// A call that is marked "collective", here or elsewhere, must be made by every rank, in the same
// order. Ranks that disagree all throw an Error that names both operations.
class World {
 public:
  enum class Reduction { kSum, kMean, kMin, kMax };

  // Collective. Joins the ranks that MASTER_ADDR, MASTER_PORT, RANK, WORLD_SIZE and LOCAL_RANK
  // describe; under srun, Slurm's variables stand in for the last three. A process that no
  // launcher started is a world of one. For ranks that a coordinator starts, see zerod/job.h.
  //
  // `device` is cpu, cuda (the GPU of LOCAL_RANK), cuda:N, or auto: cuda if there is a GPU. The
  // default is ZEROD_DEVICE, or else auto. A GPU becomes the calling thread's current one.
  static World FromEnvironment();
  static World FromEnvironment(std::string_view device);

  int rank() const;
  int size() const;
  int local_rank() const { return local_rank_; }
  bool is_global_zero() const { return rank() == 0; }
  // Where this rank computes.
  at::Device device() const;

  // Collective. Tensors have the same shape and type on every rank, and autograd sees none of it.
  void Barrier() const;
  void Broadcast(const at::Tensor& tensor, int root = 0) const;
  // In place. The terms are taken in rank order, so every rank gets the same bits.
  void AllReduce(const at::Tensor& tensor, Reduction reduction = Reduction::kSum) const;
  std::vector<at::Tensor> AllGather(const at::Tensor& tensor) const;

  // Not part of the API.
  World(std::shared_ptr<Communicator> communicator, int local_rank);
  Communicator& communicator() const { return *communicator_; }

 private:
  std::shared_ptr<Communicator> communicator_;
  int local_rank_;
};

}  // namespace zerod

#endif  // ZEROD_WORLD_H_
