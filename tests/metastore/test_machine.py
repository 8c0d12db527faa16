from curvecast.core.machine import parse_processor_name

CPUINFO = "processor\t: 0\ncpu family\t: {}\nmodel\t\t: 1\nmodel name\t: AMD EPYC\nstepping\t: 1\n"


def test_processor_name_distinguishes_generations_of_one_brand():
    assert parse_processor_name(CPUINFO.format(25) * 2) == "AMD EPYC, cpu family 25, model 1"
    assert parse_processor_name(CPUINFO.format(26)) == "AMD EPYC, cpu family 26, model 1"


def test_processor_name_is_empty_without_a_model_name():
    assert parse_processor_name("processor\t: 0\nCPU part\t: 0xd0c\n") == ""
