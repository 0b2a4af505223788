import shutil

import matplotlib.pyplot as plt
import pytest
import torch

import snn
from snn.cli import main
from snn.storage import write_json
from tests.core.execution.support import checkpoint, plastic_bundle


@pytest.fixture
def bundle(tmp_path):
    net = snn.Network("net", dt=1 * snn.ms)
    x = net.input("x", shape=("time", "batch", 4), signal_type="spikes")
    cells = net.population("h", size=3, neuron=snn.LIF())
    net.connect(x, cells.excitatory, name="x_h", synapse=snn.Delta(), weight=snn.Constant(20))
    net.expose(cells.spikes, cells.voltage, name="hidden")
    snn.compile(net).write(tmp_path / "bundle")
    return tmp_path / "bundle"


@pytest.fixture
def run(bundle, tmp_path):
    spec = snn.ExecutionSpec(bundle=bundle, inputs={"x": torch.ones(30, 2, 4)}, backend="reference")
    return snn.simulate(spec).write(tmp_path / "a run")


def drawn(folder):
    assert all(plt.imread(path).std() > 0 for path in folder.glob("[!.]*"))
    return {path.stem for path in folder.glob("[!.]*")}


def test_a_simulation_gets_its_activity_and_circuit_and_is_not_redrawn_unasked(run):
    main(["plot", str(run)])
    assert drawn(run / "plots") == {"raster", "rate", "voltage", "circuit"}
    with pytest.raises(SystemExit, match="--overwrite"):
        main(["plot", str(run)])


def test_a_simulation_whose_bundle_is_gone_still_gets_its_spikes(run, bundle, capsys):
    shutil.rmtree(bundle)
    main(["plot", str(run)])
    assert drawn(run / "plots") == {"raster", "rate"}
    assert "no circuit diagram" in capsys.readouterr().err


def test_spike_times_alone_give_the_pictures_that_a_recording_does(bundle, tmp_path):
    inputs = {"x": torch.rand(30, 2, 4, generator=torch.Generator().manual_seed(0)) < 0.5}
    for name, kept in {"events": {"recording": "none", "spike_times": ["h"]}, "table": {}}.items():
        snn.simulate(snn.ExecutionSpec(bundle=bundle, inputs=inputs, backend="reference", **kept)).write(
            tmp_path / name
        )
        main(["plot", str(tmp_path / name), "--sample", "1"])
    assert drawn(tmp_path / "events/plots") == {"raster", "rate", "circuit"}
    for picture in ("plots/raster.png", "plots/rate.png"):
        assert (tmp_path / "events" / picture).read_bytes() == (tmp_path / "table" / picture).read_bytes()


def test_a_training_run_gets_its_curves_and_confusion_matrix(tmp_path):
    (tmp_path / "metrics.csv").write_text("epoch,step,train_loss\n0,4,1.5\n")
    write_json(tmp_path / "metrics.json", {"format": 1, "confusion_matrix": [[2, 0], [1, 1]]})
    main(["plot", str(tmp_path), "--out-dir", str(tmp_path / "figures")])
    assert drawn(tmp_path / "figures") == {"learning_curves", "confusion_matrix"}


def test_a_bundle_gets_its_circuit_and_still_loads(bundle):
    main(["plot", str(bundle), "--format", "pdf"])
    assert (bundle / "plots" / "circuit.pdf").read_bytes().startswith(b"%PDF")
    assert snn.load_bundle(bundle).graph.name == "net"


def test_refusals_name_the_cause_and_write_nothing(run, tmp_path):
    with pytest.raises(SystemExit, match="sample 5 is out of range"):
        main(["plot", str(run), "--sample", "5"])
    with pytest.raises(SystemExit, match="nothing to draw"):
        main(["plot", str(tmp_path)])
    with pytest.raises(SystemExit, match="expected the folder"):
        main(["plot", str(tmp_path / "absent")])
    assert not list(tmp_path.rglob("plots"))


def test_earlier_pictures_are_replaced_and_a_users_own_are_not(run, bundle, tmp_path):
    main(["plot", str(bundle)])
    (bundle / "plots" / ".snnfuse.json").unlink()
    main(["plot", str(bundle), "--overwrite"])
    figures = tmp_path / "figures"
    main(["plot", str(run), f"--out-dir={figures}"])
    main(["plot", str(bundle), f"--out-dir={figures}", "--overwrite"])
    assert drawn(figures) == {"circuit"}
    plt.imsave(figures / "raster.png", [[0, 1]])
    with pytest.raises(SystemExit, match=r"raster\.png is not a result of snnfuse"):
        main(["plot", str(run), f"--out-dir={figures}", "--overwrite"])


def test_a_checkpoint_gets_its_circuit_in_a_folder_of_its_own(bundle, tmp_path):
    main(["plot", str(checkpoint(tmp_path / "best.ckpt", snn.load_bundle(bundle), seed=0))])
    assert drawn(tmp_path / "plots" / "best") == {"circuit"}
    with pytest.raises(SystemExit, match="expected a file"):
        main(["plot", str(tmp_path / "absent.ckpt")])


def test_a_simulation_that_kept_plastic_weights_gets_their_picture(tmp_path):
    drive = snn.PoissonInputBinding("x", 20, 1, (300,), seed=0)
    spec = snn.ExecutionSpec(bundle=plastic_bundle(), poisson_bindings=[drive], weights_every=5 * snn.ms)
    main(["plot", str(snn.simulate(spec).write(tmp_path / "run"))])
    assert drawn(tmp_path / "run" / "plots") == {"weights", "circuit"}
