from benchmarks.cache.__main__ import main


def test_it_prints_a_row_for_each_size_and_leaves_no_file(tmp_path, capsys):
    main(["--sizes", "3", "20", "--rounds", "2", "--folder", str(tmp_path)])
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()[-2:]] == ["3", "20"]
    assert not list(tmp_path.iterdir())
