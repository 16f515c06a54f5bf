from benchfleet.testing import EngineConformance


class TestReference(EngineConformance):
    engine = "reference"
