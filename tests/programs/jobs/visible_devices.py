"""Each rank sees one device, by CUDA_VISIBLE_DEVICES=$LOCAL_RANK. Start it with torchrun."""

import os
import sys


def one_visible_device():
    assert count_before_init == 1, f"NVML counts {count_before_init} devices"
    assert torch._C._cuda_getDeviceCount() == 1, "the runtime disagrees with NVML"
    check_ddp()
    assert torch.cuda.current_device() == 0


if __name__ == "__main__":
    # Odd ranks start with the variable, as from a launch script. Even ranks set it while they run.
    local_rank = os.environ["LOCAL_RANK"]
    if os.environ.get("CUDA_VISIBLE_DEVICES") != local_rank:
        os.environ["CUDA_VISIBLE_DEVICES"] = local_rank
        if int(local_rank) % 2:
            os.execv(sys.executable, [sys.executable, *sys.argv])

    import torch
    import torch.distributed as dist
    from support import check_ddp, run_checks

    count_before_init = torch.cuda.device_count()
    dist.init_process_group("nccl")
    run_checks(one_visible_device)
