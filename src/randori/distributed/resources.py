"""Fits requests for CPUs and GPUs to the Ray in use, or refuses those that it could never meet."""

from collections.abc import Sequence

from randori.base.errors import UsageError
from randori.distributed import cluster
from randori.distributed.placement import Placement, Role


def affordable(role: Role, placement: Placement) -> Role:
    """`role`, as the processes of `placement` should ask for it."""
    if not cluster.is_private():
        return role
    _require_gpus(placement.roles)
    # A private Ray that was started for something else may declare too few CPUs. They are only a
    # count, so do without.
    free = cluster.library().available_resources().get("CPU", 0)
    return role if free >= sum(each.cpus for each in placement.roles) else role._replace(cpus=0)


def bundles_for(learner: Role, placement: Placement) -> list[dict[str, float]]:
    """What to reserve for a learner and its workers together, once there is nothing else to run."""
    ray, roles = cluster.library(), [learner, *placement.roles]
    if cluster.is_private():
        _require_gpus(roles)
        if (cpus := ray.cluster_resources()["CPU"]) < sum(role.cpus for role in roles):
            roles = [learner._replace(cpus=cpus), *(r._replace(cpus=0) for r in placement.roles)]
    bundles = [{"CPU": role.cpus, "GPU": role.gpus} for role in roles if role.cpus or role.gpus]
    if not _would_fit(roles):
        group = ray.util.placement_group(bundles)  # An autoscaler adds nodes only for a request.
        try:
            arrived = group.wait(placement.options.wait_seconds)
        finally:
            ray.util.remove_placement_group(group)
        if not arrived:
            has = ray.cluster_resources()
            raise UsageError(
                f"In {placement.options.wait_seconds:g} s the cluster's nodes had no room for a "
                f"trial. It asks for {sum(r.cpus for r in roles):g} of their {has.get('CPU', 0):g} "
                f"CPUs and {sum(r.gpus for r in roles):g} of their {has.get('GPU', 0):g} GPUs. Ask "
                "for less, or raise `wait_seconds` in `cluster` if nodes are on their way."
            )
    return bundles


def _would_fit(roles: Sequence[Role]) -> bool:
    """Whether the present nodes, if they were idle, could take them, the largest first."""
    nodes = [node["Resources"] for node in cluster.library().nodes() if node["Alive"]]
    left = [[node.get("CPU", 0) + 1e-6, node.get("GPU", 0) + 1e-6] for node in nodes]
    for role in sorted(roles, key=lambda each: (each.gpus, each.cpus), reverse=True):
        room = next((each for each in left if each[0] >= role.cpus and each[1] >= role.gpus), None)
        if room is None:
            return False
        room[:] = room[0] - role.cpus, room[1] - role.gpus
    return True


def _require_gpus(roles: Sequence[Role]) -> None:
    gpus = sum(role.gpus for role in roles)
    if (present := cluster.library().cluster_resources().get("GPU", 0)) + 1e-6 < gpus:
        raise UsageError(
            f"That asks for {gpus:g} GPUs in all, and Ray finds {present:g} on this machine. Ask "
            "for fewer, or give a cluster's --address."
        )
