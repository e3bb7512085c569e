from lightning_fastpath.runtime import padding


def test_padding_is_advised_only_where_it_adds_little():
    lengths = str(padding.advice([[(4, length)] for length in range(65, 129)], 9.0, 3.0))
    assert "Padding dimension 1 of input 0 to a multiple of 8 would add 4%" in lengths
    folded = padding.advice([[(period, 36 // period)] for period in (2, 3, 12, 18)], 9.0, 3.0)
    assert "seldom come back" in str(folded) and "Padding" not in str(folded)
