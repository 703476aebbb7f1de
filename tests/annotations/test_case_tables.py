"""The annotation layouts that describe a case with several views."""

import json

import pytest
from recording_reporter import RecordingReporter
from sources import read_files, write_files

import capcli
from capcli.errors import CapcliError
from capcli.media.views import list_view_paths

FILES = ("s1/2.png", "s1/10.png", "s2/a.png")
EXPECTED_CASES = {
    "s1": (["s1/2.png", "s1/10.png"], ("Clear lungs.",)),
    "s2": (["s2/a.png"], ("A mass.",)),
}
ROW_PER_VIEW = "s1,s1/2.png,Clear lungs.\ns1,s1/10.png,{}\ns2,s2/a.png,A mass.\n"


def read_cases(root, text, images=FILES, **options):
    records = read_files(root, text if isinstance(text, dict) else {"t": text}, images, **options)
    return {
        r.id: ([p.relative_to(root).as_posix() for p in list_view_paths(r.paths)], r.captions)
        for r in records
    }


def format_single_cell_table(cell):
    return f'id,images,report\ns1,"{cell}",Clear lungs.\ns2,s2/a.png,A mass.\n'


@pytest.mark.parametrize(
    "text",
    [
        *(
            format_single_cell_table(separator.join(FILES[:2]))
            for separator in (",", "; ", "|", " ", "\n")
        ),
        format_single_cell_table("['s1/2.png', 's1/10.png']"),
        format_single_cell_table("[s1/2.png, s1/10.png]"),
        format_single_cell_table("s1"),
        "id,image_2,Image 1,report\ns1,s1/10.png,s1/2.png,Clear lungs.\ns2,,s2/a.png,A mass.\n",
        "id,view1,view2,report\ns1,s1/2.png,s1/10.png,Clear lungs.\ns2,s2/a.png,NA,A mass.\n",
        "case,report\ns1,Clear lungs.\ns2,A mass.\n",
        "Study ID,image,report\n" + ROW_PER_VIEW.format("Clear lungs."),
        "uid,filename,findings\n" + ROW_PER_VIEW.format(""),
        json.dumps(
            {
                split: [
                    {
                        "id": name,
                        "image_path": EXPECTED_CASES[name][0],
                        "report": EXPECTED_CASES[name][1][0],
                    }
                ]
                for split, name in (("train", "s1"), ("val", "s2"))
            }
        ),
    ],
)
def test_view_list_notations_give_identical_cases(tmp_path, text):
    assert read_cases(tmp_path, text) == EXPECTED_CASES


def test_column_options_select_view_and_case_columns(tmp_path):
    table = "id,side,front,text\ns1,s1/10.png,s1/2.png,Clear lungs.\ns2,,s2/a.png,A mass.\n"
    assert read_cases(tmp_path, table, image_column="front,side") == EXPECTED_CASES
    table = "visit,image,text\n" + ROW_PER_VIEW.format("Clear lungs.")
    assert read_cases(tmp_path, table, case_column="visit") == EXPECTED_CASES


@pytest.mark.parametrize("names", [("s1.txt", "s2.txt"), ("s1/report.txt", "s2/report.txt")])
def test_directory_with_one_text_is_one_case(tmp_path, names):
    assert (
        read_cases(tmp_path, dict(zip(names, ["Clear lungs.", "A mass."], strict=True)), path="")
        == EXPECTED_CASES
    )


def test_rows_are_not_merged_without_shared_text_and_case_column(tmp_path):
    assert len(read_cases(tmp_path, "case,image,text\n" + ROW_PER_VIEW.format("Ribs."))) == 3
    assert (
        len(read_cases(tmp_path, "patient,image,text\n" + ROW_PER_VIEW.format("Clear lungs."))) == 3
    )
    table = "case,image,text\n" + ROW_PER_VIEW.format("Clear lungs.")
    assert len(read_cases(tmp_path, table, case_column="image")) == 3


def test_conflicting_case_texts_are_rejected_unless_case_column_is_explicit(tmp_path):
    images = [f"{i}.png" for i in range(6)]
    table = "case,image,text\n" + "".join(
        f"c{i // 2},{i}.png,{min(i, 4) // 2 + i // 5}\n" for i in range(6)
    )
    with pytest.raises(CapcliError, match=r"those of c2 differ. --case-column 'case'"):
        read_cases(tmp_path, table, images)
    notes = RecordingReporter()
    cases = read_cases(tmp_path, table, images, case_column="case", reporter=notes)
    assert cases["c2"] == (["4.png", "5.png"], ("2", "3")) and "c2" in notes[0]


def test_same_study_number_of_two_patients_gives_two_cases(tmp_path):
    table = "patient,study,image,text\n" + "".join(
        f"p{i // 2},1,{i}.png,Normal.\n" for i in range(4)
    )
    assert list(read_cases(tmp_path, table, [f"{i}.png" for i in range(4)])) == [
        "0.png+1.png",
        "2.png+3.png",
    ]


def test_clam_and_histgen_layouts_resolve_to_feature_files(tmp_path):
    clam = [
        f"{directory}/S1.{suffix}"
        for directory, suffix in (("masks", "jpg"), ("pt_files", "pt"), ("h5_files", "h5"))
    ]
    table = "case_id,slide_id,report\nP1,S1,Benign.\n"
    assert list(read_cases(tmp_path / "a", table, clam).values()) == [
        (["h5_files/S1.h5"], ("Benign.",))
    ]
    histgen = json.dumps({"train": [{"id": "S1", "report": "Benign.", "image_path": ["/x/y.svs"]}]})
    assert read_cases(tmp_path / "b", histgen, ["S1.pt"]) == {"S1": (["S1.pt"], ("Benign.",))}


@pytest.mark.parametrize(
    "predictions",
    [
        "image_id,caption\ns1,Clear lungs.\ns2,A mass.\n",
        "case,image,prediction\n" + ROW_PER_VIEW.format("Clear lungs."),
    ],
)
def test_predictions_match_references_with_one_row_per_view(tmp_path, predictions):
    write_files(
        tmp_path, {"p": predictions, "r": "case,image,text\n" + ROW_PER_VIEW.format("Clear lungs.")}
    )
    result = capcli.score(tmp_path / "p", tmp_path / "r")
    assert result.images == 2 and result.scores["ROUGE-L"] == pytest.approx(100)
