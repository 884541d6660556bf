import copy

import torch

from parfocal.config.sections.execution import Execution
from parfocal.distributed.mesh import Mesh
from parfocal.distributed.process_group import ProcessGroup
from parfocal.execution.network.placement import PlacedNetwork
from parfocal.layout.arrangement import Layout
from parfocal.layout.precision import Precision
from parfocal.models.analysis.profile import NetworkProfile


def with_kernels(network, precision="fp32", profile=None):
    """A copy as the executor would place it on one CPU, in the same memory format."""
    layout = Layout(Execution(), Precision(precision), 2, None, 1, 1, 1, (), (), (), 2)
    mesh = Mesh(ProcessGroup(torch.device("cpu")), layout)
    return PlacedNetwork(copy.deepcopy(network), profile or NetworkProfile(), mesh, without=["channels_last"]).network
