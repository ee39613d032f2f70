"""Which GPUs a cluster's nodes offer."""

import pytest

from gpulab.errors import GpulabError
from gpulab.kube import gpu_offers


def test_the_nodes_of_nvidia_s_own_plugin_are_understood():
    def node(product, sharing, count):
        labels = {"nvidia.com/gpu.product": product, "nvidia.com/gpu.sharing-strategy": sharing}
        status = {"allocatable": {"cpu": "7910m", gpu_offers.GPU: count}}
        return {"metadata": {"labels": labels}, "spec": {}, "status": status}

    offers = gpu_offers.of_nodes(
        [
            node("A10-SHARED", "time-slicing", "4"),
            node("A100-MIG-1g.5gb", "none", "7"),
            node("H100", "none", "8"),
            node("L4", "none", "0"),
        ]
    )
    assert [(offer.kind, offer.most) for offer in offers] == [
        ("share of a GPU", 1),
        ("1g.5gb slice", 1),
        ("whole GPU", 8),
    ]
    assert gpu_offers.choose(offers, None, 1, None).selector == {"nvidia.com/gpu.product": "H100"}
    with pytest.raises(GpulabError, match="Did you mean H100"):
        gpu_offers.choose(offers, "H10", 1, None)


def test_an_offer_has_the_architecture_of_its_nodes():
    labels = {"nvidia.com/gpu.product": "GH200", "kubernetes.io/arch": "arm64"}
    status = {"allocatable": {gpu_offers.GPU: "1"}}

    (offer,) = gpu_offers.of_nodes([{"metadata": {"labels": labels}, "spec": {}, "status": status}])

    assert offer.architecture == "arm64"
