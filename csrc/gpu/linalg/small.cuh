// Small matrices on a GPU, in one launch. Each is read once into shared memory and written once
// from it. A block takes as many as fit, with n threads for each, so no thread idles on padding.
#pragma once

#include "common/linalg/cholesky.h"
#include "common/linalg/eigh.h"
#include "common/linalg/solve.h"
#include "gpu/linalg/jacobi.cuh"
#include "gpu/linalg/small.h"
#include "gpu/linalg/team.cuh"

namespace torchkeel::gpu {

// What every GPU grants a block without being asked.
inline constexpr int kSharedBytes = 48 << 10;

template <class Algorithm, class T, int kThreads>
__global__ void __launch_bounds__(kThreads)
    team_kernel(const typename Algorithm::Problem p, int64_t tasks, int cells_each) {
  const BlockTeam<T> team(launch_memory<T>(), cells_each);
  // A team past the end repeats the last task, since it must still come to every barrier.
  const int64_t task = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  Algorithm::load(team, p, lesser(task, tasks - 1), team.cells());
  team.sync();
  Algorithm::compute(team, p);
  team.sync();
  if (task < tasks) Algorithm::store(team, p, task, team.cells());
  Algorithm::review(team, p, lesser(task, tasks - 1), team.cells(), task < tasks,
                    reinterpret_cast<uint32_t*>(team.cells()));
}

template <class Algorithm, class T, int kThreads>
void launch_teams(const typename Algorithm::Problem& p, const Context& context) {
  const int64_t tasks = Algorithm::tasks(p);
  const int cells = linalg::pitch_of(Algorithm::cells(p)), bytes = cells * sizeof(T);
  const int fit = lesser(kThreads / p.n, kSharedBytes / bytes);
  const int teams = lesser(fit, ceil_div(tasks, context.multiprocessors));
  launch_kernel(TK_KERNEL(team_kernel<Algorithm, T, kThreads>), ceil_div(tasks, teams),
                dim3(p.n, teams), teams * bytes, context, p, tasks, cells);
}

// A large block gives the threads that work out rotations more matrices to do side by side.
template <class T>
void SmallLinalg<T>::run(const linalg::EighProblem& p, const Context& context) {
  p.n == 2   ? launch_jacobi<T, 2>(p, context)
  : p.n == 3 ? launch_jacobi<T, 3>(p, context)
  : p.n == 4 ? launch_jacobi<T, 4>(p, context)
             : launch_teams<linalg::Eigh, T, 256>(p, context);
}

template <class T>
void SmallLinalg<T>::run(const linalg::CholeskyProblem& p, const Context& context) {
  launch_teams<linalg::Cholesky, T, 128>(p, context);
}

template <class T>
void SmallLinalg<T>::run(const linalg::SolveProblem& p, const Context& context) {
  launch_teams<linalg::Solve, T, 128>(p, context);
}

}  // namespace torchkeel::gpu
