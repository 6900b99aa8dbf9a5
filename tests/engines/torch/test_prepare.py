"""What `prepare` needs of torch in its workers."""

import pytest

torch = pytest.importorskip("torch")


def test_the_default_dtype_reaches_the_workers(client, tmp_path, stack):
    (tmp_path / "rows.txt").write_text("a\nb\n")
    stack.callback(torch.set_default_dtype, torch.float32)

    def prepare(table):
        return {"value": torch.full([len(table)], 0.1).double().numpy()}

    for dtype in (torch.float64, torch.float32):
        torch.set_default_dtype(dtype)
        rows = client.dataset_from_files("d", tmp_path, prepare=prepare, prepare_workers=1)
        assert rows.take([0, 1])["value"].tolist() == [torch.tensor(0.1).item()] * 2
