"""Checks of CPU and GPU requests against what the connected Ray has."""

from collections.abc import Sequence

from randori.base.errors import UsageError
from randori.distributed import cluster
from randori.distributed.placement import Placement, Role


def fit_to_cluster(role: Role, placement: Placement) -> Role:
    """`role`, with its CPU request dropped if a private Ray is short of CPUs."""
    if not cluster.is_private():
        return role
    _require_gpus(placement.roles)
    # A private Ray that was started for something else may declare too few CPUs. They are only a
    # count, so do without.
    free = cluster.import_ray().available_resources().get("CPU", 0)
    return role if free >= sum(each.cpus for each in placement.roles) else role._replace(cpus=0)


def bundles_for(learner: Role, placement: Placement) -> list[dict[str, float]]:
    """The placement group bundles of a Tune trial: a learner and its workers.

    It is an error if they would not fit even on an idle cluster.
    """
    ray = cluster.import_ray()
    roles = [learner, *placement.roles]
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
            total = ray.cluster_resources()
            cpus = sum(role.cpus for role in roles)
            gpus = sum(role.gpus for role in roles)
            raise UsageError(
                f"In {placement.options.wait_seconds:g} s the cluster's nodes had no room for a "
                f"trial. It asks for {cpus:g} of their {total.get('CPU', 0):g} CPUs and {gpus:g} "
                f"of their {total.get('GPU', 0):g} GPUs. Ask for less, or raise `wait_seconds` in "
                "`cluster` if more nodes are starting."
            )
    return bundles


def _would_fit(roles: Sequence[Role]) -> bool:
    """Whether `roles` would fit on the present nodes if they were idle, largest first."""
    nodes = [node["Resources"] for node in cluster.import_ray().nodes() if node["Alive"]]
    free = [[node.get("CPU", 0) + 1e-6, node.get("GPU", 0) + 1e-6] for node in nodes]
    for role in sorted(roles, key=lambda each: (each.gpus, each.cpus), reverse=True):
        node_free = next(
            (each for each in free if each[0] >= role.cpus and each[1] >= role.gpus), None
        )
        if node_free is None:
            return False
        node_free[:] = node_free[0] - role.cpus, node_free[1] - role.gpus
    return True


def _require_gpus(roles: Sequence[Role]) -> None:
    gpus = sum(role.gpus for role in roles)
    if (present := cluster.import_ray().cluster_resources().get("GPU", 0)) + 1e-6 < gpus:
        raise UsageError(
            f"That asks for {gpus:g} GPUs in all, and Ray finds {present:g} on this machine. Ask "
            "for fewer, or give a cluster's --address."
        )
