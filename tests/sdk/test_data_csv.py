import re
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from numpy.testing import assert_array_equal

from tierfed import UsageError
from tierfed.data import read_data
from tierfed.schema import Schema

SCHEMA = Schema(task="classification", input=(2,), outputs=2, columns=("a", "b"), labels=("no", "yes"))
REGRESSION = {"task": "regression", "outputs": 1, "labels": None}
CLEAN = "a,b,label\n1.5,2000,yes\n-3,,no\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("csv") / "ward.csv"

    def read(text, **changes):
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return read_data(path, replace(SCHEMA, **changes))

    return read


FORMS = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "quoted and padded": ' "A" , B\u00a0,"Label"\n"1.5" , 2000 , YES \n -3 ,"" ,no',
    "blank rows": "\n" + CLEAN.replace("\n", "\n,,\n \n"),
    "trailing columns": CLEAN.replace("\n", ",,\n"),
    "titles": '"Ward 5; first visits\nExported,2024-05-01,by me,v2\n\n' + CLEAN,
    "decimal commas": "a;b;label\n1,5;2.000;yes\n-3;;no\n",
    "thousands": 'a,b,label\n1.5,"2,000",yes\n\u22123,N/A,no\n',
    "full width": CLEAN.replace("1.5", "\uff11\uff0e\uff15"),
    "pandas index": ",a,b,label\n0,1.5,2000,yes\n1,-3,NaN,no\n",
    "savetxt": "# a,b,label\n1.5e+00,2e+03,1.000e+00\n-3e+00,nan,0.000e+00\n",
    "other order and extras": 'label,note,b,note,a\nyes,"x,\ny",2000,,1.5\nno,,?,z,-3\n',
    "spaces": "Ward 5 as of today\n\n   a      b  label\n 1.5   2000    yes  \n  -3    NaN     no\n",
    "R write.table": '"a" "b" "label"\n"1" 1.5 2000 "yes"\n"2" -3 NA "no"\n',
    "R write.table with commas": '"a","b","label"\n"1",1.5,2000,"yes"\n"2",-3,NA,"no"\n',
    "R write.csv2": '"";"a";"b";"label"\n"1";1,5;2000;"yes"\n"2";-3;NA;"no"\n',
    "MATLAB": "% saved by a script\n% a b label\n   1.5000000e+00   2.0000000e+03   1.0000000e+00\n  -3 NaN 0\n",
    "pandas to_string": "                  at    a       b label\n0 2025-03-04 08:00:00  1.5  2000.0   yes\n"
    "1 2025-03-04 08:00:01 -3.0     NaN    no",
    "closing semicolons": "a,b,label\n1.5,2000,yes;\n-3,,no;\n",
    "serial monitor": "".join(f"08:00:0{at}.120 -> {line}\r\r\n" for at, line in enumerate(CLEAN.split())),
    "serial plotter": "a:1.5,b:2000,label:yes\na:-3,b:nan,label:no\n",
    "named with spaces": "a = 1.5 b = 2000 label = yes\na = -3 b = nan label = no\n",
    "colours": CLEAN.replace("yes", "\x1b[0;32myes\x1b[0m"),
    "units": "a,b,label\nm/s,1/min,\n1.5,2000,yes\n-3,,no\n",
    "comments": "a,b,label\n1.5,2000,yes\n# paused\n-3,,no\n",
    "joined files": "a,b,label\n1.5,2000,yes\na,b,label\n-3,null,no\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, form):
    data = read(FORMS[form])
    assert_array_equal(data.x, [[1.5, 2000], [-3, np.nan]])
    assert (data.y.tolist(), data.owners) == ([1, 0], None)
    assert (data.x.dtype, data.y.dtype) == (np.float32, np.int64)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("1,2,no\n3,4,yes", "line 1: '1,2,no' is data with no header"),
        ("0,11;0,19;0\n0,2;0,3;1", "line 1: '0,11;0,19;0' is data with no header"),
        ("1,2,no\n" + CLEAN, "line 1: '1,2,no' is data with no header"),
        ("a,bb,label\n", "no column 'b'; is it 'bb'?"),
        ("a,b,A,label\n", "columns 1 and 3 are both called 'a'"),
        ("a,b,kind\n", 'add label = "<column>" under [data]. There are a, b, kind'),
        ("a,b,class,target\n", "cannot tell which column"),
        (CLEAN + "1,2", "line 4: the header has 3 columns, but '1,2' has 2"),
        (CLEAN + "1,5,2,no", "line 4: the header has 3 columns, but '1,5,2,no' has 4"),
        (CLEAN + "1,high,no", "line 4, column 'b': 'high' is not a number"),
        (CLEAN + "1,1_0,no", "'1_0' is not a number"),
        (CLEAN + "1,10\u00b2,no", "is not a number"),
        (CLEAN + "1,-inf,no", "'-inf' is infinite"),
        (CLEAN + "nan,1e39,no", "'1e39' is infinite or too large"),
        (CLEAN + "\n1,2,yess", "line 5: unknown label 'yess'; did you mean 'yes'?"),
        (CLEAN + '1,"2,5",no', "line 4, column 'b': '2,5' does not fit the decimal mark"),
        ("a;b;label\n1,234;2;no", "line 2: '1,234' could be 1.234 or 1234"),
        ("a;b;label\n1.234;2;no", "line 2: '1.234' could be 1.234 or 1234"),
        ('a,b,label,note\n1,2,no,"oops\n3,4,yes,\n', "line 2: a quote is not closed"),
        ("id,a,b,label\n1,2,3,no\nTotal,2,3,0", "line 3: 'Total' is not a sample"),
        ("a,b,label,device\n1,2,no, ", "line 2: the device is missing"),
        ("a,b,label,device\n1,2,no,shed\n1,2,no,Shed", "line 3: is the device 'Shed' the same as 'shed'?"),
        (CLEAN + "\0\0\0", "line 4 has zero bytes"),
        (CLEAN.encode("utf-16"), "save it as CSV UTF-8"),
        pytest.param("a," * (3 << 20), "line 1 is over", id="endless line"),
    ],
)
def test_a_mistake_names_its_place_and_its_cause(read, text, message):
    with pytest.raises(UsageError, match=r"ward\.csv.*" + re.escape(message)):
        read(text)


@pytest.mark.parametrize(("key", "line"), [("columns", 'columns = ["a", "b"]'), ("labels", 'labels = ["no", "yes"]')])
def test_a_device_gives_the_line_that_the_job_lacks(read, key, line):
    with pytest.raises(UsageError, match=r"under \[data\].*" + re.escape(line)):
        read(CLEAN, **{key: None})


def test_a_header_alone_is_no_rows(read):
    data = read("a,b,label,device")
    assert (data.x.shape, data.y.shape, data.owners.shape) == ((0, 2), (0,), (0,))


def test_the_device_column_names_owners(read):
    assert read("Device,a,b,label\n p ,1,2,no\nq,1,2,no").owners.tolist() == ["p", "q"]


def test_the_jobs_own_missing_values_match_by_value(read):
    data = read("a,b,label\n-999.0,1,no\nTRUE,Offline,no", missing=("-999", "offline"))
    assert_array_equal(data.x, [[np.nan, 1], [1, np.nan]])


def test_none_can_be_a_class_and_case_can_tell_classes_apart(read):
    data = read("a,b,label\n1,2,a\n1,2,A\n1,2,None", labels=("A", "a", "none"), outputs=3)
    assert data.y.tolist() == [1, 0, 2]


def test_regression_targets_are_numbers(read):
    assert read("a;b;y\n1;2;0,5", **REGRESSION).y.tolist() == [[0.5]]


@pytest.mark.parametrize(("missing", "changes"), [("", {}), ("?", {}), ("NA", REGRESSION), ("-200", REGRESSION)])
def test_a_row_with_no_label_is_kept_aside(read, missing, changes):
    data = read(f"a,b,y\n1,2,1\n3,4,{missing}\n5,6,0\n", missing=("-200",), **changes)
    assert (data.x.tolist(), data.y.ravel().tolist()) == ([[1, 2], [5, 6]], [1, 0])
    assert data.unlabelled.x.tolist() == [[3, 4]]


def test_a_table_of_inputs_alone_is_unlabelled_but_any_further_column_may_be_the_label(read):
    assert read("b,a\n1,2\n", label=("state",)).unlabelled.x.tolist() == [[2, 1]]
    with pytest.raises(UsageError, match="no column 'state'; is it 'status'"):
        read("b,a,status\n1,2,no\n", label=("state",))


@pytest.mark.parametrize(
    "text",
    [
        "1.5,2000,yes\n-3,,no\n",
        "0,1,2\n1.5,2000,yes\n-3,,no\n",
        "00,no\n1.5,2000,yes\n-3,,no\n",
        "1,5;2000;yes\n-3;;no\n",
        "  1.5  2000 yes  \n -3   NaN  no  \n",
        "Booting the logger\nfirst,second,third\n1.5,2000,yes\n-3,,no\n",
    ],
)
def test_the_job_names_the_columns_of_a_file_with_no_header(read, text):
    data = read(text, header=("a", "b", "label"))
    assert_array_equal(data.x, [[1.5, 2000], [-3, np.nan]])
    assert data.y.tolist() == [1, 0]
    with pytest.raises(UsageError, match=r"line \d.* has 3 columns, but header under \[data\] names 5"):
        read(text, header=("a", "b", "label", "c", "d"))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_the_job_names_an_encoding(read, encoding):
    text = CLEAN.replace("a,", "\u00b0C,", 1).encode(encoding)
    assert read(text, encoding=encoding, columns=("\u00b0C", "b")).x[0].tolist() == [1.5, 2000]
    with pytest.raises(UsageError, match="encoding = "):
        read(text)


def test_words_are_coded_alike_and_an_unseen_one_has_a_place(read):
    data = read("a,b,label\nH,1,no\n l ,2,no\nXL,3,no\n,4,no\n", categories={"a": ("L", "M", "H")})
    assert_array_equal(data.x[:, 0], [2, 0, 3, np.nan])


def test_several_labels_are_columns_of_truths(read):
    multi = {"task": "multi-label", "label": ("p", "q"), "labels": ("p", "q")}
    data = read("a,b,q,p\n1,2,1,no\n3,4,TRUE,Yes\n5,6,,0\n", **multi)
    assert (data.y.tolist(), data.count_unlabelled()) == ([[0, 1], [1, 1]], 1)
    with pytest.raises(UsageError, match="line 2, 'q': '2' does not say"):
        read("a,b,q,p\n1,2,2,0\n", **multi)


def test_a_mistake_far_down_a_file_is_named_by_its_line(read):
    rows = "a,b,label\n" + "1.25,2.5,yes\n\n" * 9000
    for last, message in (("1,x2,no", "column 'b': 'x2'"), ("1,2,maybe", "unknown label")):
        with pytest.raises(UsageError, match=f"line 18002.*{message}"):
            read(rows + last + "\n1,2,no\n")


@given(st.lists(st.tuples(*[st.floats(width=32, allow_infinity=False)] * 2), max_size=8))
def test_any_float32_survives(read, rows):
    data = read("a,b,label\n" + "".join(f"{a!r},{b!r},no\n" for a, b in rows))
    assert_array_equal(data.x, np.array(rows, np.float32).reshape(-1, 2))


@given(st.sampled_from(["", "a,b,label\n", "a;b;label\n1;"]), st.text('ab01.,;"\n\t -e?\ufeff#', max_size=30))
def test_any_text_is_read_or_refused(read, start, text):
    try:
        read(start + text)
    except UsageError as error:
        assert "ward.csv" in str(error)


def test_rows_are_not_kept_as_text(read):
    text = ("a,b,label\n" + "1.25,2.5,yes\n" * 20_000).encode()
    tracemalloc.start()
    data = read(text)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * (data.x.nbytes + data.y.nbytes)
