import logging

from lmtrain.training import logs


def test_the_log_keeps_early_messages_and_rotates(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "MAX_LOG_BYTES", 300)
    log = logging.getLogger("lmtrain.test")
    with logs.captured():
        log.info("before the folder")
        logs.write_to(tmp_path, rank=0)
        log.info("x" * 260)
    assert "before the folder" in (tmp_path / "train.log.1").read_text()
    assert "xxx" in (tmp_path / "train.log").read_text()
