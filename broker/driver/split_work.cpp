#include "broker/driver/split_work.hpp"

namespace ctxbroker::broker {

std::vector<ipc::Box> split_at_edges(const ipc::Box& box, const BytesBeforeEdge& before_edge) {
  std::vector<ipc::Box> parts;
  for (std::vector<ipc::Box> rest{box}; !rest.empty();) {
    ipc::Box front = rest.back();
    rest.pop_back();
    const auto whole = [&](const ipc::Pitched& end) {
      const std::uint64_t size = ipc::extent_bytes(front, end);
      return before_edge(end.address, size) == size;
    };
    if (whole(front.to) && whole(front.from)) {
      parts.push_back(front);
      continue;
    }
    ipc::Box back = front;
    std::uint64_t x = 0;
    std::uint64_t y = 0;
    std::uint64_t z = 0;
    if (front.depth > 1) {
      z = front.depth /= 2;
    } else if (front.height > 1) {
      y = front.height /= 2;
    } else {
      x = front.width = before_edge(front.from.address, before_edge(front.to.address, front.width));
    }
    back.width -= x;
    back.height -= y;
    back.depth -= z;
    for (ipc::Pitched* end : {&back.to, &back.from}) end->address = end->row(y, z) + x;
    rest.insert(rest.end(), {back, front});
  }
  return parts;
}

std::vector<ipc::Fill> split_at_edges(const ipc::Fill& fill, const BytesBeforeEdge& before_edge) {
  const ipc::Pitched target{fill.to, fill.pitch, fill.rows};
  std::vector<ipc::Fill> parts;
  for (const ipc::Box& box : split_at_edges(
           ipc::Box{target, target, fill.count * fill.width, fill.rows, 1}, before_edge)) {
    ipc::Fill& part = parts.emplace_back(fill);
    part.to = box.to.address;
    part.count = box.width / fill.width;
    part.rows = box.height;
  }
  return parts;
}

}  // namespace ctxbroker::broker
