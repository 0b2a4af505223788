import pytest

import snn
from tests.core.taught import taught


@pytest.mark.parametrize(
    ("keywords", "lacking"),
    [
        ({"plasticity": snn.STDP(a_plus=0.1, a_minus=0.1, w_max=1)}, r"plasticity \(STDP\)"),
        ({"short_term": snn.TsodyksMarkram()}, r"short-term plasticity \(TsodyksMarkram\)"),
    ],
)
def test_an_export_refuses_plasticity_by_name(keywords, lacking, tmp_path):
    model = snn.Model(snn.compile(taught(3, 2, **keywords)))
    with pytest.raises(snn.SnnError, match=f"projection 'k': NIR has no {lacking}"):
        snn.nir.to_nir(model, tmp_path / "net.nir", outputs=["post.spikes"])
    assert not list(tmp_path.iterdir())
