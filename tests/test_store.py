import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import synthetic_logits

import layerlens as ll
from layerlens.tables.registry import TABLES
from layerlens.trace import persistence
from layerlens.trace.construction import logit_fields
from layerlens.trace.folder.runs import writing_run


@given(st.integers(1, 4), st.integers(1, 40), st.integers(2, 9), st.integers(1, 200), st.booleans())
def test_round_trip(layers, samples, classes, block_values, named):
    logits, labels = synthetic_logits(layers, samples, classes)
    ids = [f"é/{number}" for number in range(samples)] if named else None
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as run:
        patch.setattr("layerlens.trace.folder.logits.BLOCK_VALUES", block_values)
        patch.setattr("layerlens.trace.folder.logits.BLOCKS_PER_PART", 3)
        patch.setattr("layerlens.trace.folder.predictions.PART_ROWS", 25)
        original = ll.Trace.from_logits(logits, labels, ids=ids, order="layers-first")
        original.save(run)
        loaded = ll.load(run)
        np.testing.assert_array_equal(loaded.logits(), logits)
        pd.testing.assert_frame_equal(loaded.predictions(), original.predictions())
        pd.testing.assert_frame_equal(pd.read_parquet(f"{run}/predictions"), original.predictions())


def test_pandas_reads_the_logits_without_layerlens(arrays, trace, tmp_path):
    trace.save(tmp_path)
    rows = pd.read_parquet(tmp_path / "logits").sort_values(["layer", "sample_id"])
    np.testing.assert_array_equal(np.stack(rows["logits"]).reshape(arrays[0].shape), arrays[0])


def test_tables_do_not_depend_on_row_order_block_size_or_threads(arrays, monkeypatch):
    def tables(order):
        trace = ll.Trace.from_logits(arrays[0][:, order], arrays[1][order], ids=order)
        found = {
            name: table.compute(trace, "class") if table.is_breakdown else table.compute(trace)
            for name, table in TABLES.items()
            if table.applies(trace)
        }
        return {
            name: frame.drop(columns="settings", errors="ignore")
            .sort_values(["sample_id"] * ("sample_id" in frame), kind="stable")
            .reset_index(drop=True)
            for name, frame in found.items()
        }

    monkeypatch.setenv("LAYERLENS_THREADS", "1")
    plain = tables(np.arange(600))
    monkeypatch.setenv("LAYERLENS_THREADS", "5")
    monkeypatch.setattr("layerlens.trace.folder.logits.BLOCK_VALUES", 1500)
    monkeypatch.setattr("layerlens.analysis.parallel.TILE_VALUES", 300)
    for name, frame in tables(np.random.default_rng(0).permutation(600)).items():
        pd.testing.assert_frame_equal(frame, plain[name], atol=1e-5, obj=name)


def test_other_content_needs_overwrite_and_only_our_files_are_replaced(arrays, trace, tmp_path):
    ll.tables.analyze(trace.save(tmp_path), only="calibration")
    mine = [tmp_path / "notes.txt", tmp_path / "tables" / "mine.parquet", tmp_path / "logits" / "mine.txt"]
    for file in mine:
        file.write_text("mine")
    trace.save(tmp_path)
    shifted = ll.Trace.from_logits(arrays[0] + 1, arrays[1], cost=[1, 2, 4, 7, 10])
    with pytest.raises(ll.LayerlensError, match="--overwrite"):
        shifted.save(tmp_path)
    assert (tmp_path / "tables" / "layers.parquet").exists()
    np.testing.assert_array_equal((before := ll.load(tmp_path)).logits(), arrays[0])
    shifted.save(tmp_path, overwrite=True)
    assert not (tmp_path / "tables" / "layers.parquet").exists()
    assert [file.read_text() for file in mine] == ["mine"] * 3
    with pytest.raises(ll.LayerlensError, match="has changed"):
        before.readings()


def test_a_run_can_be_replaced_by_a_transform_of_itself(trace, tmp_path):
    saved = trace.save(tmp_path).scaled().save(tmp_path, overwrite=True)
    np.testing.assert_allclose(saved.logits(), trace.scaled().logits())


def test_a_folder_of_someone_elses_is_left_alone(trace, tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "mine"}')
    with pytest.raises(ll.LayerlensError, match="not written by layerlens"):
        trace.save(tmp_path, overwrite=True)
    assert "mine" in (tmp_path / "manifest.json").read_text()


def test_a_second_writer_is_refused(trace, tmp_path):
    with writing_run(tmp_path, "import", False), pytest.raises(ll.LayerlensError, match="Another process"):
        trace.save(tmp_path)


def test_a_full_disk_leaves_a_run_that_says_how_to_finish_it(trace, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("layerlens.trace.folder.logits._row_group", full)
        with pytest.raises(ll.LayerlensError, match=r"cal-00000\.parquet: No space left"):
            trace.save(tmp_path)
    with pytest.raises(ll.LayerlensError, match="same `layerlens import` again"):
        ll.load(tmp_path)
    assert len(trace.save(tmp_path)) == 600


def flip_a_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 4]) + content[middle + 1 :]


@pytest.mark.parametrize("part", ["logits/test-00000.parquet", "predictions/part-00000.parquet", "samples.parquet"])
@pytest.mark.parametrize("damage", [flip_a_bit, lambda content: content[:-20], None])
def test_a_damaged_or_missing_part_is_named(trace, tmp_path, part, damage):
    trace.save(tmp_path)
    file = tmp_path / part
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(ll.LayerlensError, match=part):
        ll.tables.layers(ll.load(tmp_path))


def test_a_newer_format_is_refused(trace, tmp_path):
    trace.save(tmp_path)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(ll.LayerlensError, match="Upgrade layerlens"):
        ll.load(tmp_path)


def test_more_than_two_to_the_31_logits_read_back(tmp_path, monkeypatch):
    """Every sample has the same logits, so parts of one size are links to one file, and the disk is spared."""
    row, write_logits, written = (
        np.arange(2 * 8192, dtype=np.float32).reshape(2, 1, -1) / 1000,
        persistence.write_logits,
        {},
    )

    def linking(path, ids, blocks):
        blocks = list(blocks)
        if (size := sum(len(block.rows) for block, _ in blocks)) in written:
            path.hardlink_to(written[size])
        else:
            write_logits(path, ids, blocks)
            written[size] = path

    monkeypatch.setattr(persistence, "write_logits", linking)
    logits = np.broadcast_to(row, (2, 2**17 + 2, 8192))
    trace = ll.Trace(**logit_fields(logits)).save(tmp_path)
    sizes = list(trace.map_blocks(lambda _, values: values.size * (values == row).all()))
    assert (sum(sizes), max(sizes)) == (logits.size, 2**21)
    assert logits.size > 2**31


def test_row_groups_are_copied_from_their_page_and_decoded_only_if_that_fails(arrays, trace, tmp_path, monkeypatch):
    saved, decoded, read = trace.save(tmp_path), set(), pq.ParquetFile.read_row_group

    def recording(file, group, columns, **options):
        decoded.update(columns)
        return read(file, group, columns, **options)

    monkeypatch.setattr(pq.ParquetFile, "read_row_group", recording)
    np.testing.assert_array_equal(saved.logits(), arrays[0])
    assert "logits" not in decoded
    part = tmp_path / "logits/cal-00000.parquet"
    pq.write_table(pq.read_table(part), part, compression="zstd")
    np.testing.assert_array_equal(ll.load(tmp_path).logits(), arrays[0])
    assert "logits" in decoded


def test_logits_that_were_edited_in_place_are_refused(trace, tmp_path):
    frame = pd.read_parquet(part := trace.save(tmp_path).path / "logits/cal-00000.parquet")
    frame.assign(logits=[row[::-1] for row in frame["logits"]]).to_parquet(part)
    with pytest.raises(ll.LayerlensError, match=r"cal-00000\.parquet is damaged or was edited"):
        ll.load(tmp_path).logits()


def test_a_flipped_bit_in_the_logits_of_version_1_is_noticed(tmp_path):
    run = shutil.copytree(Path(__file__).parent / "fixtures/v1/run", tmp_path / "run")
    part, first = run / "logits/cal-00000.parquet", ll.load(run).logits("cal")[0, 0].tobytes()
    part.write_bytes(part.read_bytes().replace(first, flip_a_bit(first)))
    with pytest.raises(ll.LayerlensError, match=r"cal-00000\.parquet"):
        ll.load(run).logits()
